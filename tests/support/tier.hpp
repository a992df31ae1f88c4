// A suite with the prefix Huge runs only in `make test-huge`, and takes all of what it otherwise
// takes a share of.
#pragma once

#include <gtest/gtest.h>

#include <string_view>

namespace faltung::test {

inline bool is_huge_tier() {
  const std::string_view suite = testing::UnitTest::GetInstance()->current_test_suite()->name();
  return suite.starts_with("Huge");
}

}  // namespace faltung::test
