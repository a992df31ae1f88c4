#include "runtime/workspace.hpp"

#include <gtest/gtest.h>

#include "cpu/cpu.hpp"

namespace faltung {
namespace {

TEST(Workspace, IsSharedOverTimeButNeverAtOnce) {
  const auto backend = cpu::make_backend();
  Workspace workspace(*backend);
  const void* first = workspace.lease({}, 1000).data();
  const Workspace::Lease held = workspace.lease({}, 10);
  EXPECT_EQ(held.data(), first);
  EXPECT_NE(workspace.lease({}, 10).data(), first);
  EXPECT_EQ(workspace.lease({}, 0).data(), nullptr);
}

TEST(Workspace, OutlivesAFailedAllocation) {
  const auto backend = cpu::make_backend();
  Workspace workspace(*backend);
  EXPECT_THROW(workspace.lease({}, std::size_t{1} << 60U), OutOfMemory);
  EXPECT_NE(workspace.lease({}, 10).data(), nullptr);
}

}  // namespace
}  // namespace faltung
