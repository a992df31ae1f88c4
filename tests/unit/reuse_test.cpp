// When a choice is reused and when it is made again, on the scripted device.
#include <random>
#include <thread>

#include "planner/select/layer.hpp"
#include "support/expectations.hpp"
#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

using testing::HasSubstr;

class ReuseTest : public ScriptedTest {
 protected:
  ReuseTest() { script = {{"favoured", 30}, {"fast", 10}}; }

  std::uint64_t tunings_over(std::initializer_list<int> widths, Retune retune) {
    for (const int width : widths) EXPECT_EQ(call(shape(width), {.retune = retune}), "fast");
    return statistics().tunings;
  }
};

bool is_odd(const Problem& problem) { return problem.x().shape[2] % 2 == 1; }

TEST_F(ReuseTest, ASecondCallIsAHitThatAllocatesAndWaitsForNothing) {
  script[1].workspace = 1000;
  call();
  const std::pair<int, int> before(backend->allocations, backend->waits);
  call();
  EXPECT_EQ(before, (std::pair<int, int>(backend->allocations, backend->waits)));
  EXPECT_EQ(statistics().selections, 1U);
  EXPECT_EQ(statistics().cache_hits, 1U);
  EXPECT_GT(statistics().selecting_seconds, 0);
  EXPECT_EQ(lines.size(), 1U);
}

TEST_F(ReuseTest, ASecondProcessPlansOnlyThePickAndRunsItOnce) {
  call();
  start();
  EXPECT_EQ(call(), "fast");
  EXPECT_EQ(call_log.plans, (std::map<std::string, int>{{"fast", 1}}));
  EXPECT_EQ(call_log.runs, call_log.plans);
  EXPECT_EQ(statistics().store_hits, 1U);
}

TEST_F(ReuseTest, AnotherDeviceOrALostConfigTunesAgain) {
  call();
  script.pop_back();
  start();
  EXPECT_EQ(call(), "favoured");
  EXPECT_EQ(statistics().tunings, 1U);
  model = "Another";
  start();
  call();
  EXPECT_EQ(statistics().tunings, 1U);
}

TEST_F(ReuseTest, Always) { EXPECT_EQ(tunings_over({40, 41, 400, 40}, Retune::always), 3U); }

TEST_F(ReuseTest, WhenFar) { EXPECT_EQ(tunings_over({40, 41, 90, 400}, Retune::when_far), 2U); }

TEST_F(ReuseTest, Never) { EXPECT_EQ(tunings_over({40, 41, 4000}, Retune::never), 1U); }

TEST_F(ReuseTest, TheNearestStoredShapeServesANewBatch) {
  call(shape(40));
  script[0].microseconds = 1;
  start();
  call(shape(160));
  start();
  EXPECT_EQ(call(shape(40, "", 3)), "fast");
  EXPECT_EQ(call(shape(45, "", 4)), "favoured");
  EXPECT_THAT(log(), HasSubstr("from the ranking at 2x160"));
  EXPECT_EQ(statistics().near_reuses, 2U);
  EXPECT_EQ(statistics().tunings, 0U);
}

TEST_F(ReuseTest, ANearPickThatIsWrongHereIsBarredHereOnly) {
  script[1].is_wrong = is_odd;
  script.push_back({"close", 11});
  EXPECT_EQ(call(shape(40)), "fast");
  EXPECT_EQ(call(shape(41)), "close");
  EXPECT_EQ(call(shape(42)), "fast");
  EXPECT_EQ(statistics().tunings, 1U);
}

TEST_F(ReuseTest, ANearPickThatRefusesWithNoCloseSecondCausesATuning) {
  script[1].takes = std::not_fn(is_odd);
  script.push_back({.name = "odd", .microseconds = 5, .takes = is_odd});
  call(shape(40));
  EXPECT_EQ(call(shape(41)), "odd");
}

TEST_F(ReuseTest, RandomImageSizesCauseFewTunings) {
  std::mt19937 random(1);
  for (int image = 0; image < 200; ++image) {
    const auto side = [&] { return std::to_string(3 + random() % 45); };
    call(Problem::parse("w=1x1x3x3 x=1x1x" + side() + "x" + side()));
  }
  EXPECT_LE(statistics().tunings, 10U);
}

TEST(Layer, IsAllButTheSizesAndTheScales) {
  const auto layer = [](const char* text) { return layer_text(Problem::parse(text)); };
  EXPECT_EQ(layer("x=2x4x9x9 w=4x4x3x3 pad=1 layout=nhwc alpha=3"),
            "forward x=*x4x*x* w=4x4x3x3 pad=1 layout=nhwc alpha=*");
  EXPECT_EQ(layer("x=2x4x9 w=4x4x3 x_strides=99x20x2"), "forward x=*x4x* w=4x4x3 x_strides=*");
  EXPECT_EQ(layer("backward_bias y=2x4x9"), "backward_bias y=*x4x*");
}

TEST_F(ReuseTest, WarmUpChoicesAreMadeAgainAfterNCallsOfTheLayer) {
  settings.warmup_calls = 3;
  script[0].workspace = 5000;
  EXPECT_EQ(call(shape(40)), "favoured");
  EXPECT_EQ(call(shape(41)), "favoured");
  EXPECT_EQ(call(shape(40)), "favoured");
  EXPECT_EQ(statistics().tunings, 0U);
  EXPECT_EQ(call(shape(40)), "fast");
  EXPECT_EQ(call(shape(41)), "fast");
  EXPECT_EQ(device->workspace.usage().held, 0U);
  EXPECT_EQ(call(shape(40, "stride=2")), "favoured");
}

TEST_F(ReuseTest, APlanIsNeverProvisional) {
  settings.warmup_calls = 3;
  call();
  EXPECT_EQ(device->plan_cache.for_plan(shape(8), overlay({}), {})->candidate.algorithm, "fast");
}

TEST_F(ReuseTest, ResetClearsChoicesAndWorkspace) {
  settings.store.folder = "";
  script[1].workspace = 5000;
  call();
  EXPECT_EQ(backend->used(), 5000U);
  device->reset();
  EXPECT_EQ(backend->used(), 0U);
  call();
  EXPECT_EQ(statistics().tunings, 2U);
}

TEST_F(ReuseTest, ThePlanUnusedLongestGivesWay) {
  settings.max_plans = 2;
  for (const int width : {8, 9, 8, 10, 8}) call(shape(width));
  EXPECT_EQ(statistics().selections, 3U);
  call(shape(9));
  EXPECT_EQ(statistics().selections, 4U);
}

TEST_F(ReuseTest, RunsAreTimedOnRequest) {
  call();
  EXPECT_EQ(device->clock.seconds(), 0);
  settings.time_runs = true;
  start();
  call();
  call();
  EXPECT_NEAR(device->clock.seconds(), 20e-6, 1e-9);
}

TEST_F(ReuseTest, ThreadsThatMeetOneProblemTuneItOnce) {
  start();
  {
    std::array<std::jthread, 8> threads;
    for (auto& thread : threads) thread = std::jthread([&] { call(); });
  }
  EXPECT_EQ(statistics().tunings, 1U);
  EXPECT_EQ(statistics().selections, 1U);
}

TEST_F(ReuseTest, ThreadsStreamsResetsAndEvictionsMix) {
  settings.max_plans = 3;
  settings.warmup_calls = 5;
  settings.time_runs = true;
  settings.workspace_limit = {.bytes = 10'000};
  script = {{"none", 30}, {"small", 20, 2000}, {"large", 10, 6000}};
  start();
  {
    std::array<std::jthread, 6> threads;
    for (int number = 0; auto& thread : threads) {
      thread = std::jthread([&, mine = number++] {
        for (int round = 0; round < 150; ++round) {
          call(shape(8 + round % 5, mine == 0 ? "deterministic=1" : ""), {},
               stream_number(mine / 2));
          if (mine == 1 && round % 40 == 0) device->reset();
        }
      });
    }
  }
  EXPECT_GT(device->workspace.usage().peak, 6000U - 1);
  EXPECT_LE(device->workspace.usage().peak, 10'000U);
}

using PinTest = ReuseTest;

TEST_F(PinTest, RacesOnlyThatAlgorithmOrRunsOneConfig) {
  script.insert(script.end(), {{"vendor:a", 50}, {"vendor:b", 40}});
  EXPECT_EQ(call({.pins = {.forward = "vendor"}}), "vendor:b");
  EXPECT_EQ(call({.pins = {.forward = "vendor:a"}}), "vendor:a");
  EXPECT_EQ(call_log.runs["fast"], 0);
  EXPECT_EQ(call({.pins = {.backward_data = "vendor"}}), "fast");
}

TEST_F(PinTest, ACallCanLiftTheEnginesPin) {
  settings.selection.pins.forward = "favoured";
  EXPECT_EQ(call({.mode = Select::exhaustive}), "favoured");
  EXPECT_EQ(call({.pins = {.forward = "auto"}}), "fast");
}

TEST_F(PinTest, ThatCannotBeKeptFallsBackAndSaysSo) {
  script.insert(script.end(),
                {{.name = "odd", .takes = is_odd}, {.name = "wrong", .is_wrong = always}});
  for (const auto& [pin, reason] : {std::pair("odd", "odd: not in the script"),
                                    {"typo", "the device has only favoured, fast, odd, wrong"},
                                    {"fast:x", "no config 'x'"},
                                    {"wrong", "failed the check"}}) {
    start();
    EXPECT_EQ(call({.pins = {.forward = pin}}), "fast");
    EXPECT_THAT(log(), AllOf(HasSubstr("falling back from the pinned"), HasSubstr(reason)));
    EXPECT_EQ(statistics().fallbacks, 1U);
    const Selection strict{.pins = {.forward = pin}, .strict = true};
    EXPECT_THROW(call(strict), Error);
  }
  EXPECT_THAT([&] { call({.pins = {.forward = "odd"}, .strict = true}); },
              is_rejected_with("the algorithm is odd", "not in the script"));
}

TEST_F(PinTest, ReachesAnAlgorithmThroughARewriteAndTakesPrintedNames) {
  has_rewrites = true;
  script.push_back({.name = "choosy", .microseconds = 50, .takes = [](const Problem& p) {
                      return p.options().padding.after[0] == 0;
                    }});
  const Problem cropped = shape(8, "pad=0:-1");
  EXPECT_EQ(call(cropped, {.pins = {.forward = "choosy"}, .strict = true}), "choosy");
  EXPECT_THAT(log(), HasSubstr("picked pad(choosy)"));
  EXPECT_EQ(call(cropped, {.pins = {.forward = "pad(favoured)"}, .strict = true}), "favoured");
  const auto supports = [&](const Problem& problem, const char* name) {
    return device->plan_cache.planner().supports(problem, name);
  };
  EXPECT_TRUE(supports(cropped, "choosy"));
  EXPECT_FALSE(supports(cropped, "fast(choosy)"));
  EXPECT_EQ(supports(shape(8), "pad").reason, "the padding is even");
}

TEST(Pin, RefusesMalformedNames) {
  for (const char* name : {"pad(", "pad)", "(cudnn)", ":eng0", "a b", "pad(a)b", "pad(:x)"}) {
    EXPECT_THAT([&] { overlay({.pins = {name}}); }, is_rejected_with("expected a name")) << name;
  }
}

}  // namespace
}  // namespace faltung::test
