// The default mode: calls run what is ready, and races go on in slices between them.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <thread>

#include "planner/select/layer.hpp"
#include "support/expectations.hpp"
#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

class DeferredTest : public ScriptedTest {
 protected:
  // The cost model has them the wrong way round.
  DeferredTest() {
    script = {{.name = "slow", .microseconds = 3000},
              {.name = "middle", .microseconds = 2100},
              {.name = "fast", .microseconds = 2000}};
  }

  void start_deferring(double largest_flops = 1e9) {
    start();
    backend->largest_race = WorkSize{largest_flops, 1e9};
  }

  /// A call, after the program's other work.
  std::string step(const Problem& problem = shape(8), const Selection& selection = {}) {
    ScriptedBackend::spend(0.02);
    return call(problem, selection);
  }

  void step_until_tuned(const Problem& problem = shape(8), const Selection& selection = {}) {
    int steps = 0;
    do {
      step(problem, selection);
    } while (pending() > 0 && ++steps < 1000);
    ASSERT_EQ(pending(), 0U);
  }
};

TEST_F(DeferredTest, TheFirstCallRunsOnePlanOnce) {
  start_deferring();
  EXPECT_EQ(call(), "slow");
  EXPECT_THAT(call_log.runs, testing::ElementsAre(testing::Pair("slow", 1)));
  EXPECT_EQ(pending(), 1U);
}

TEST_F(DeferredTest, RacesTakeAShareOfTheTimeInShortSlicesAndHoldNoMemory) {
  start_deferring();
  const double begun = backend->now();
  int slices = 0;
  for (int steps = 0; steps < 1000 && (steps == 0 || pending() > 0); ++steps) {
    const double before = statistics().selecting_seconds;
    step();
    const double slice = statistics().selecting_seconds - before;
    slices += slice > 0 ? 1 : 0;
    EXPECT_LT(slice, 0.1);
    EXPECT_EQ(backend->used(), 0U);
  }
  EXPECT_EQ(call(), "fast");
  EXPECT_GT(slices, 2);
  EXPECT_EQ(statistics().candidates_timed, 3U);
  EXPECT_LT(statistics().selecting_seconds, 0.2 * (backend->now() - begun));
}

TEST_F(DeferredTest, AProgramThatWaitsForInputEarnsNoTime) {
  start_deferring();
  for (int request = 0; request < 10; ++request) {
    ScriptedBackend::spend(1);
    backend->idle_seconds += 1;
    call();
  }
  EXPECT_EQ(statistics().candidates_timed, 0U);
}

TEST_F(DeferredTest, TheLargestLayerComesFirst) {
  start_deferring();
  for (int steps = 0; steps < 1000 && statistics().tunings == 0; ++steps) {
    step(shape(8));
    step(shape(800));
  }
  EXPECT_EQ(statistics().candidates_timed, 3U);
  for (int steps = 0; steps < 50; ++steps) step(shape(800));
  EXPECT_EQ(call(shape(800)), "fast");
  EXPECT_EQ(call(shape(8)), "slow");
}

TEST_F(DeferredTest, ALayerThatIsNoLongerCalledHoldsUpNoOther) {
  start_deferring();
  call(shape(80000));
  for (int steps = 0; steps < 200; ++steps) step();
  EXPECT_EQ(call(), "fast");
  EXPECT_EQ(statistics().tunings, 1U);
}

TEST_F(DeferredTest, AWrongWinnerNeverRunsForACall) {
  script.back().is_wrong = always;
  start_deferring();
  step_until_tuned();
  EXPECT_EQ(call(), "middle");
  EXPECT_EQ(statistics().barred, 1U);
}

TEST_F(DeferredTest, TheNextProcessStartsWithWhatWasFinished) {
  start_deferring();
  step_until_tuned();
  start_deferring();
  EXPECT_EQ(call(), "fast");
  EXPECT_EQ(pending(), 0U);
}

TEST_F(DeferredTest, ANearSizeRunsTheCheckedPickAtOnce) {
  start_deferring();
  step_until_tuned();
  call_log.runs.clear();
  EXPECT_EQ(call(shape(11)), "fast");
  EXPECT_THAT(call_log.runs, testing::ElementsAre(testing::Pair("fast", 1)));
  EXPECT_EQ(pending(), 0U);
  EXPECT_EQ(call(shape(80)), "slow");
}

TEST_F(DeferredTest, ANearSizeThatThePickRefusesGetsARaceOfItsOwn) {
  script.back().takes = [](const Problem& problem) { return problem.x().shape[2] == 8; };
  start_deferring();
  step_until_tuned();
  EXPECT_EQ(call(shape(11)), "slow");
  step_until_tuned(shape(11));
  EXPECT_EQ(call(shape(11)), "middle");
}

TEST_F(DeferredTest, AVendorsPickIsCheckedOnEachSize) {
  script.back().name = "vendor";
  script.back().is_wrong = [](const Problem& problem) { return problem.x().shape[2] == 11; };
  start_deferring();
  step_until_tuned();
  EXPECT_EQ(call(), "vendor");
  step_until_tuned(shape(11));
  EXPECT_EQ(call(shape(11)), "middle");
}

TEST_F(DeferredTest, ALargeProblemRacesAtASmallerSize) {
  start_deferring(shape(100, "", 1).flops());
  step_until_tuned(shape(1000, "", 6));
  EXPECT_EQ(call(shape(1000, "", 6)), "fast");
  EXPECT_THAT(log(), testing::HasSubstr("from the ranking at 1x65"));
}

TEST_F(DeferredTest, TheHostsKernelRunsUntilOursHasBeatenIt) {
  start_deferring();
  for (const auto& [microseconds, winner] : {std::pair(2500, "fast"), {1000, "host"}}) {
    const Selection selection = with_host(microseconds);
    const Problem problem = shape(microseconds / 10, microseconds == 1000 ? "beta=1" : "");
    EXPECT_EQ(call(problem, selection), "host");
    step_until_tuned(problem, selection);
    EXPECT_EQ(call(problem, selection), winner);
  }
}

TEST_F(DeferredTest, OursRunsWhatTheHostsKernelRefuses) {
  start_deferring();
  const Selection selection = with_host(-1);
  EXPECT_EQ(call(selection), "slow");
  for (int steps = 0; steps < 200; ++steps) step(shape(8), selection);
  EXPECT_EQ(call(selection), "fast");
}

TEST_F(DeferredTest, RewritesWhosePartsAreDisturbedStillFinish) {
  has_rewrites = true;
  for (ScriptedConfig& config : script) {
    config.takes = [](const Problem& problem) {
      return problem.options().activation == Activation::none;
    };
    config.delay_microseconds = 5000;
  }
  start_deferring();
  step_until_tuned(shape(8, "activation=relu"));
  const std::uint64_t tunings = statistics().tunings;
  for (int steps = 0; steps < 100; ++steps) step(shape(8, "activation=relu"));
  EXPECT_EQ(statistics().tunings, tunings);
  for (int steps = 0; steps < 600; ++steps) step(shape(8, "activation=relu"));
  EXPECT_GT(statistics().tunings, tunings);
}

TEST_F(DeferredTest, WaitingTunesAllAndNearSizesShareARace) {
  start_deferring();
  for (const int width : {8, 9, 800}) call(shape(width));
  EXPECT_EQ(pending(), 3U);
  wait();
  EXPECT_EQ(pending(), 0U);
  for (const int width : {8, 9, 800}) EXPECT_EQ(step(shape(width)), "fast");
  EXPECT_EQ(statistics().tunings, 2U);
}

TEST_F(DeferredTest, PlansPinsAndOtherModesDoNotDefer) {
  start_deferring();
  call();
  EXPECT_EQ(device->plan_cache.for_plan(shape(8), overlay({}), {})->candidate.algorithm, "fast");
  EXPECT_EQ(call(shape(80), {.mode = Select::tune}), "fast");
  EXPECT_EQ(call(shape(800), {.pins = {"middle"}}), "middle");
  EXPECT_EQ(pending(), 0U);
  for (int steps = 0; steps < 100; ++steps) EXPECT_EQ(step(shape(8, "deterministic=1")), "slow");
}

TEST_F(DeferredTest, AnInterruptedSliceIsTakenUpAgain) {
  bool is_asked_to_stop = true;
  settings.interrupt = [&] { return is_asked_to_stop && statistics().candidates_timed > 0; };
  start_deferring();
  EXPECT_THROW(step_until_tuned(), Interrupted);
  is_asked_to_stop = false;
  step_until_tuned();
  EXPECT_EQ(call(), "fast");
}

TEST_F(DeferredTest, ThreadsCallAndWaitSideBySide) {
  start_deferring();
  const auto work = [&](int number) {
    for (int steps = 0; steps < 150; ++steps) {
      step(shape(8 << (2 * (steps % 3))));
      if (number == 0 && steps % 60 == 59) wait();
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int number = 0; number < 4; ++number) threads.emplace_back(work, number);
  }
  wait();
  for (const int width : {8, 32, 128}) EXPECT_EQ(call(shape(width)), "fast");
}

TEST(Reduced, IsTheSameLayerAndNoLarger) {
  int smaller = 0;
  for (const std::string pass : {"forward", "backward_data", "backward_filter", "backward_bias"}) {
    for (const std::string layer :
         {"x=5x3x301x77 w=4x3x3x3 stride=2 pad=1", "x=3x8x99x200 w=8x1x5x5 groups=8 layout=nhwc",
          "x=1x2x9000 w=2x2x700 pad=causal dilation=2", "x=2x1x70x70x70 w=1x1x3x3x3"}) {
      const Problem problem = Problem::parse(fmt::format("{} {}", pass, layer));
      const Problem least = reduced(problem, {});
      EXPECT_EQ(layer_text(least), layer_text(problem));
      EXPECT_EQ(least.y().shape[0], 1);
      EXPECT_EQ(reduced(problem, work_of(problem)), problem);
      smaller += 3 * work_of(least).image_bytes < work_of(problem).image_bytes ? 1 : 0;
    }
  }
  EXPECT_EQ(smaller, 16);
}

}  // namespace
}  // namespace faltung::test
