#include "runtime/workspace.hpp"

#include <thread>

#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

class WorkspaceTest : public testing::Test {
 protected:
  // Null if it is refused.
  const void* lease(int stream, std::size_t bytes, Claim claim = Claim::modest) {
    const auto granted = workspace.lease(stream_number(stream), bytes, claim);
    return granted ? granted->data() : nullptr;
  }

  ScriptedBackend backend;
  Workspace workspace{backend, backend, WorkspaceLimit{.bytes = 1000}};
};

TEST_F(WorkspaceTest, AStreamsBufferOnlyGrowsAndNeverCountsTwice) {
  lease(0, 600);
  const void* grown = lease(0, 900);
  EXPECT_EQ(lease(0, 10), grown);
  EXPECT_EQ(workspace.usage().peak, 900U);
  EXPECT_EQ(backend.used(), 900U);
}

TEST_F(WorkspaceTest, IsSharedOverTimeButNeverAtOnce) {
  const void* first = lease(0, 100);
  const auto held = workspace.lease(stream_number(0), 10, Claim::modest);
  EXPECT_EQ(held ? held->data() : nullptr, first);
  EXPECT_NE(lease(0, 10), first);
  EXPECT_NE(lease(1, 10), first);
}

TEST_F(WorkspaceTest, ARefusalByTheBudgetFreesNothing) {
  const void* first = lease(0, 600);
  EXPECT_EQ(lease(0, 1001, Claim::firm), nullptr);
  EXPECT_EQ(lease(1, 600), nullptr);
  EXPECT_TRUE(backend.holds(first));
}

TEST_F(WorkspaceTest, AQuietStreamGivesUpItsBuffer) {
  lease(0, 600);
  for (std::uint64_t round = 0; round < Workspace::patience; ++round)
    EXPECT_EQ(lease(1, 600), nullptr);
  EXPECT_NE(lease(1, 600), nullptr);
  EXPECT_EQ(workspace.usage().peak, 600U);
}

TEST_F(WorkspaceTest, AFirmClaimFreesOtherBuffersWhenTheDeviceIsFull) {
  backend.capacity = 500;
  lease(0, 300);
  EXPECT_EQ(lease(1, 300), nullptr);
  EXPECT_NE(lease(1, 300, Claim::firm), nullptr);
}

TEST_F(WorkspaceTest, BorrowedMemoryCountsAndThenGoes) {
  lease(0, 600);
  EXPECT_EQ(workspace.borrow(backend, 800, 1000).size(), 800U);
  EXPECT_EQ(workspace.usage().peak, 800U);
  EXPECT_EQ(backend.used(), 0U);
  EXPECT_THROW(workspace.borrow(backend, 1001, 1000), OutOfMemory);
}

TEST_F(WorkspaceTest, ThreadsOnOneStreamTakeTurnsWhenOnlyOneBufferFits) {
  std::array<std::jthread, 4> threads;
  for (auto& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < 500; ++round) {
        const auto granted = workspace.lease({}, 700, Claim::modest);
        auto* const word = static_cast<int*>(granted ? granted->data() : nullptr);
        ASSERT_NE(word, nullptr);
        *word = round;
        std::this_thread::yield();
        ASSERT_EQ(*word, round);
      }
    });
  }
}

}  // namespace
}  // namespace faltung::test
