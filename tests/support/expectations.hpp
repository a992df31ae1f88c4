// Matchers and skips that many tests share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

#include "cuda/cuda.hpp"
#include "faltung/error.hpp"

namespace faltung::test {

/// Matches a callable that throws InvalidArgument with all of these in its message.
template <class... Parts>
auto is_rejected_with(const Parts&... parts) {
  return testing::ThrowsMessage<InvalidArgument>(testing::AllOf(testing::HasSubstr(parts)...));
}

}  // namespace faltung::test

/// With FALTUNG_REQUIRE_GPU set, a missing GPU fails the test, so that a GPU run cannot pass idle.
#define FALTUNG_SKIP_WITHOUT_GPU()                                                 \
  if (const auto census = faltung::cuda::find_devices(); census.devices.empty()) { \
    ASSERT_EQ(std::getenv("FALTUNG_REQUIRE_GPU"), nullptr) << census.reason;       \
    GTEST_SKIP() << "no GPU: " << census.reason;                                   \
  }
