// Choices and runs under a workspace budget, short memory and graph capture, on the scripted
// device.
#include <cstdlib>

#include "support/expectations.hpp"
#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

using testing::HasSubstr;

class BudgetTest : public ScriptedTest {
 protected:
  BudgetTest() {
    script = {{"large", 10, 8 * mebibyte}, {"small", 20, 2 * mebibyte}, {"none", 30}};
  }

  void start_with(std::size_t bytes) {
    settings.workspace_limit = {.bytes = bytes};
    start();
  }
  std::size_t peak() const { return device->workspace.usage().peak; }
};

TEST_F(BudgetTest, HoldsDuringTuningAndALargerOneTimesWhatWasLeftOut) {
  start_with(4 * mebibyte);
  EXPECT_EQ(call(), "small");
  EXPECT_EQ(peak(), 2 * mebibyte);
  EXPECT_THAT(find()[2].reason,
              HasSubstr("it needs 8388608 bytes of workspace, and the limit is 4194304"));
  start_with(8 * mebibyte);
  EXPECT_EQ(call(), "large");
  EXPECT_EQ(statistics().candidates_timed, 1U);
}

TEST_F(BudgetTest, ZeroStillGivesAnAnswerInEveryMode) {
  for (const Select mode : {Select::heuristic, Select::tune, Select::exhaustive}) {
    start_with(0);
    EXPECT_EQ(call({.mode = mode}), "none");
    EXPECT_EQ(peak(), 0U);
  }
}

TEST_F(BudgetTest, ALimitPerCallTakesTheNextInTheRanking) {
  EXPECT_EQ(call(), "large");
  EXPECT_EQ(call({.workspace_per_call = 3 * mebibyte}), "small");
  EXPECT_THAT(log(), HasSubstr("not large: it needs 8388608 bytes"));
  EXPECT_EQ(call(), "large");
  EXPECT_EQ(statistics().tunings, 1U);
  EXPECT_EQ(statistics().fallbacks, 1U);
}

TEST_F(BudgetTest, AShareIsOfFreeMemoryLessTheReserve) {
  settings.workspace_limit = {.share_of_free = 0.5, .reserve_bytes = 10 * mebibyte};
  start();
  backend->capacity = 25 * mebibyte;
  EXPECT_EQ(call(), "small");
  backend->capacity = 26 * mebibyte;
  device->reset();
  EXPECT_EQ(call(), "large");
}

TEST_F(BudgetTest, TheDefaultLeavesALittleWhenMemoryIsBelowTheReserve) {
  start();
  backend->capacity = 16 * mebibyte;
  EXPECT_EQ(call(), "small");
}

TEST_F(BudgetTest, AShareCountsWhatTheCallersAllocatorHasCached) {
  ScriptedBackend cache;
  settings.allocator = {
      [&](std::size_t bytes, Device, Stream on) { return cache.allocate(bytes, on); },
      [&](void* memory, Device) { cache.release(memory); }};
  start();
  backend->capacity = 0;
  EXPECT_EQ(call(), "none");
  settings.allocator.cached_bytes = [](Device) { return 100 * mebibyte; };
  start();
  backend->capacity = 0;
  EXPECT_EQ(call(), "large");
  device.reset();
}

TEST_F(BudgetTest, IsOneOverAllStreams) {
  start_with(11 * mebibyte);
  EXPECT_EQ(call(shape(8), {}, stream_number(0)), "large");
  EXPECT_EQ(call(shape(8), {}, stream_number(1)), "small");
  EXPECT_EQ(call(shape(8), {}, stream_number(2)), "none");
  EXPECT_EQ(statistics().fallbacks, 2U);
  EXPECT_LE(peak(), 11 * mebibyte);
}

TEST_F(BudgetTest, AFailedAllocationRunsTheNextUntilMemoryIsBack) {
  find();
  backend->largest_block = 4 * mebibyte;
  EXPECT_EQ(call(), "small");
  EXPECT_THAT(log(), HasSubstr("falling back from large"));
  call();
  const int allocations = backend->allocations;
  EXPECT_EQ(call(), "small");
  EXPECT_EQ(backend->allocations, allocations);
  backend->largest_block = 8 * mebibyte;
  for (std::uint64_t round = 0; round < Workspace::patience; ++round) call();
  EXPECT_EQ(call(), "large");
}

TEST_F(BudgetTest, AFallbackIsCheckedToo) {
  script[1].is_wrong = always;
  find();
  backend->largest_block = 4 * mebibyte;
  EXPECT_EQ(call(), "none");
  EXPECT_EQ(statistics().barred, 1U);
}

TEST_F(BudgetTest, AChoiceMadeWhileMemoryWasShortIsMadeAgain) {
  start();
  backend->largest_block = 4 * mebibyte;
  EXPECT_EQ(call(), "small");
  backend->largest_block = 8 * mebibyte;
  for (int round = 0; round < 256; ++round) call();
  EXPECT_EQ(call(), "large");
}

TEST_F(BudgetTest, ALibraryThatLackedMemoryToStartIsNotStoredAsARefusal) {
  const auto usual = script[0].takes;
  script[0].takes = [](const Problem&) -> bool { throw OutOfMemory("no room for a handle"); };
  EXPECT_EQ(call(), "small");
  script[0].takes = usual;
  start();
  EXPECT_EQ(call(), "large");
}

TEST_F(BudgetTest, ASmallerBatchStandsInWhenTheTensorsDoNotFitTwice) {
  script = {{.name = "wrong", .is_wrong = always}, {"favoured", 30}, {"fast", 10}};
  start();
  backend->largest_block = 5000;
  EXPECT_EQ(call(shape(500, "", 8)), "fast");
  EXPECT_THAT(log(), AllOf(HasSubstr("from a batch of 2"), HasSubstr("unchecked")));
  EXPECT_EQ(statistics().unchecked, 1U);
}

TEST_F(BudgetTest, ARewriteTakesALeanerPartToFit) {
  has_rewrites = true;
  for (ScriptedConfig& scripted : script)
    scripted.takes = [](const Problem& p) { return p.options().padding.after[0] == 0; };
  start_with(8 * mebibyte);
  EXPECT_EQ(call(shape(8, "pad=0:-1")), "small");
}

TEST_F(BudgetTest, ADeterministicCallTakesAnotherStreamsBufferButNeverFallsBack) {
  const Problem problem = shape(8, "deterministic=1");
  start_with(11 * mebibyte);
  EXPECT_EQ(call(problem, {}, stream_number(0)), "large");
  EXPECT_EQ(call(problem, {}, stream_number(1)), "large");
  device->reset();
  backend->largest_block = 4 * mebibyte;
  EXPECT_THAT([&] { call(problem); },
              testing::ThrowsMessage<Error>(HasSubstr("no other algorithm may")));
}

TEST_F(BudgetTest, ADeterministicPickDoesNotDependOnFreeMemory) {
  start();
  backend->capacity = 9 * mebibyte;
  EXPECT_EQ(call(), "small");
  EXPECT_EQ(call(shape(8, "deterministic=1")), "large");
}

TEST_F(BudgetTest, TheCallersAllocatorSuppliesEverything) {
  ScriptedBackend pool;
  settings.allocator = {[&](std::size_t bytes, Device, Stream stream) {
                          return bytes > 4 * mebibyte ? nullptr : pool.allocate(bytes, stream);
                        },
                        [&](void* memory, Device) { pool.release(memory); }};
  EXPECT_EQ(call(), "small");
  EXPECT_TRUE(pool.holds(call_log.last_workspace));
  EXPECT_EQ(backend->allocations, 0);
  device.reset();
  EXPECT_EQ(pool.used(), 0U);
}

TEST_F(BudgetTest, AMisalignedAllocationIsRefused) {
  alignas(256) static std::array<char, 32> block;
  settings.allocator = {[](std::size_t, Device, Stream) { return &block[16]; },
                        [](void*, Device) {}};
  EXPECT_THAT([&] { call(); }, is_rejected_with("aligned to 16 bytes, expected 256"));
}

class CaptureTest : public BudgetTest {
 protected:
  std::pair<std::shared_ptr<void>, std::string> capture(const Problem& problem) {
    const int waits = backend->waits;
    backend->begin_capture(stream);
    std::string ran = call(problem, {}, stream);
    EXPECT_EQ(backend->waits, waits);
    return {backend->end_capture(), ran};
  }

  Stream stream = stream_number(1);
};

TEST_F(CaptureTest, ANewProblemIsNotTimedUntilItIsCalledOutsideAGraph) {
  script = {{"favoured", 30}, {"fast", 10}};
  start();
  EXPECT_EQ(capture(shape(8)).second, "favoured");
  EXPECT_EQ(call_log.runs, (std::map<std::string, int>{{"favoured", 1}}));
  EXPECT_EQ(statistics().unchecked, 1U);
  EXPECT_EQ(call(), "fast");
  EXPECT_EQ(capture(shape(8)).second, "fast");
  EXPECT_EQ(capture(shape(9)).second, "fast");
  start();
  EXPECT_EQ(capture(shape(8)).second, "fast");
  EXPECT_EQ(statistics().unchecked, 0U);
}

class StreamOrderedTest : public CaptureTest {
 protected:
  void SetUp() override {
    settings.allocator = {[this](std::size_t bytes, Device, Stream on) {
                            ++requests;
                            return bytes > largest ? nullptr : pool.allocate(bytes, on);
                          },
                          [this](void* memory, Device) { pool.release(memory); },
                          [](Device) { return true; }};
    start();
    ASSERT_EQ(call(), "large");
    requests = 0;
  }

  void TearDown() override { device.reset(); }

  ScriptedBackend pool;
  std::size_t largest = 64 * mebibyte;
  int requests = 0;
};

TEST_F(StreamOrderedTest, EachRunTakesABlockAndReturnsItWithoutWaiting) {
  const int waits = backend->waits;
  EXPECT_EQ(call(), "large");
  const auto [graph, ran] = capture(shape(8));
  EXPECT_EQ(ran, "large");
  EXPECT_EQ(requests, 2);
  EXPECT_EQ(backend->waits, waits);
  EXPECT_EQ(pool.used(), 0U);
  EXPECT_EQ(statistics().workspace_bytes, 0U);
}

TEST_F(StreamOrderedTest, ARefusalStandsForAWhile) {
  largest = 4 * mebibyte;
  // Checking the fallback frees memory, which ends the first refusal.
  for (int round = 0; round < 2; ++round) EXPECT_EQ(call(), "small");
  largest = 64 * mebibyte;
  EXPECT_EQ(call(), "small");
  for (std::uint64_t round = 0; round < Workspace::patience; ++round) call();
  EXPECT_EQ(call(), "large");
}

TEST_F(CaptureTest, AGraphsWorkspaceIsItsOwnAndOutlivesGrowthResetAndTheEngine) {
  start();
  call(shape(8), {.workspace_per_call = 3 * mebibyte}, stream);
  const void* eager = call_log.last_workspace;
  settings.selection.workspace_per_call = 3 * mebibyte;
  const auto graph = capture(shape(8)).first;
  const void* captured = call_log.last_workspace;
  EXPECT_NE(captured, eager);
  EXPECT_EQ(call(shape(8), {.workspace_per_call = 8 * mebibyte}, stream), "large");
  device->reset();
  const std::weak_ptr<EngineContext> engine_context = device->engine_context;
  device.reset();
  ASSERT_FALSE(engine_context.expired());
  EXPECT_TRUE(backend->holds(captured));
  EXPECT_EQ(backend->used(), 2 * mebibyte);
}

TEST_F(CaptureTest, GraphsCountAgainstTheBudgetUntilTheyAreGone) {
  start_with(11 * mebibyte);
  find();
  auto first = capture(shape(8));
  auto second = capture(shape(8));
  EXPECT_EQ(first.second + " " + second.second, "large small");
  first = {};
  EXPECT_EQ(capture(shape(8)).second, "large");
  EXPECT_EQ(call(), "large");
  EXPECT_LE(peak(), 11 * mebibyte);
}

TEST_F(CaptureTest, ADeviceKeptForAGraphGoesAfterIt) {
  start();
  auto graph = capture(shape(8)).first;
  const std::weak_ptr<EngineContext> engine_context = device->engine_context;
  start();
  EXPECT_FALSE(engine_context.expired());
  graph.reset();
  start();
  EXPECT_TRUE(engine_context.expired());
}

}  // namespace
}  // namespace faltung::test
