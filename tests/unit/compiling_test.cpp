// What is compiled ahead of a choice, on the scripted device.
#include <thread>

#include "planner/tune/compiler_pool.hpp"
#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class CompilingTest : public ScriptedTest {
 protected:
  static ScriptedConfig with_kernels(const std::string& name, double microseconds, double likely) {
    return {.name = name,
            .microseconds = microseconds,
            .likely_microseconds = likely,
            .kernels = {name, "shared"}};
  }

  std::multiset<std::string> compile(const std::vector<Problem>& problems,
                                     const Selection& selection = {}) {
    start();
    device->plan_cache.compile(problems, overlay(selection));
    return call_log.compiled;
  }
};

TEST_F(CompilingTest, TakesEachKernelOfTheLikelyWinnersOnceAndRunsNothing) {
  script = {with_kernels("a", 10, 10), with_kernels("b", 9, 14), with_kernels("c", 20, 20)};
  EXPECT_THAT(compile({shape(8)}), ElementsAre("a for 8", "b for 8", "shared for 8"));
  EXPECT_THAT(call_log.runs, IsEmpty());
  EXPECT_EQ(compile({shape(8)}, {.mode = Select::exhaustive}).count("c for 8"), 1U);
  EXPECT_THAT(compile({shape(8)}, {.mode = Select::heuristic}),
              ElementsAre("a for 8", "shared for 8"));
  EXPECT_THAT(compile({shape(8, "deterministic=1")}), ElementsAre("a for 8", "shared for 8"));
  EXPECT_THAT(compile({shape(8)}, {.pins = {.forward = "c"}}),
              ElementsAre("c for 8", "shared for 8"));
}

TEST_F(CompilingTest, SkipsAShapeThatHasOrWillBorrowARanking) {
  script = {{.name = "a", .kernels = {"a"}}};
  const std::vector shapes{shape(8), shape(9), shape(90)};
  EXPECT_THAT(compile(shapes), ElementsAre("a for 8", "a for 90"));
  EXPECT_THAT(compile(shapes, {.retune = Retune::never}), ElementsAre("a for 8"));
  EXPECT_EQ(compile(shapes, {.retune = Retune::always}).size(), 3U);
  call(shape(8));
  EXPECT_THAT(compile({shape(8)}), IsEmpty());
  EXPECT_THAT(compile({shape(9)}), IsEmpty());
}

TEST_F(CompilingTest, ReachesThePartsOfARewrite) {
  has_rewrites = true;
  script = {{.name = "a", .kernels = {"a"}, .takes = [](const Problem& problem) {
               return problem.x().shape[2] == 9;
             }}};
  EXPECT_THAT(compile({shape(8, "pad=0:1")}), ElementsAre("a for 9"));
}

TEST_F(CompilingTest, ARaceCompilesOneThatIsFarBehindOnlyIfTheModelWasWrong) {
  script = {with_kernels("favourite", 10, 10), with_kernels("behind", 17, 17)};
  EXPECT_THAT(find()[1].reason, HasSubstr("too far behind to compile"));
  EXPECT_EQ(call_log.plans["behind"] + call_log.compiled.count("behind for 8"), 0U);

  const auto winner_among = [&](const ScriptedConfig& first, const ScriptedConfig& second) {
    script = {first, second};
    model += "'";
    start();
    return call();
  };
  EXPECT_EQ(winner_among(with_kernels("a", 30, 10), with_kernels("b", 17, 17)), "b");
  // The device is far faster than the model thinks.
  EXPECT_EQ(winner_among(with_kernels("a", 2, 10), with_kernels("b", 1, 14)), "b");
  EXPECT_EQ(winner_among(with_kernels("broken", -1, 10), with_kernels("b", 90, 90)), "b");
}

TEST_F(CompilingTest, TheLongerTheRunsTheMoreConfigsOfOneAlgorithmAreCompiled) {
  const auto winner_at = [&](double microseconds, const Selection& selection = {}) {
    script.clear();
    for (int place = 1; place <= 4; ++place) {
      script.push_back(with_kernels("a:" + std::to_string(place), microseconds * (1 - 0.1 * place),
                                    microseconds));
    }
    model += "'";
    start();
    std::string winner = call(selection);
    // It is the last that was compiled, and they all share one more kernel.
    EXPECT_EQ(std::to_string(call_log.compiled.size() - 1), winner.substr(2));
    return winner;
  };
  EXPECT_EQ(winner_at(5), "a:2");
  EXPECT_EQ(winner_at(25), "a:3");
  EXPECT_EQ(winner_at(40), "a:4");
  EXPECT_EQ(winner_at(5, {.mode = Select::exhaustive}), "a:4");
}

TEST_F(CompilingTest, AThirdConfigStandsInForTwoThatFail) {
  script = {with_kernels("a:1", -1, 5), with_kernels("a:2", -1, 5), with_kernels("a:3", 5, 5)};
  EXPECT_EQ(call(), "a:3");
}

TEST_F(CompilingTest, ADetourIsTunedOnlyIfItsCopiesLeaveItAChance) {
  has_rewrites = true;
  const Problem problem = Problem::parse("x=1x64x64 w=64x64x1 dtype=f16");
  const auto tunings = [&](double microseconds, Select mode) {
    script = {with_kernels("a", microseconds, microseconds)};
    model += "'";
    start();
    const auto found = device->plan_cache.list(problem, overlay({.mode = mode}));
    const Candidate& detour = *std::ranges::find(found, "relayout", &Candidate::algorithm);
    EXPECT_EQ(detour.reason.find("its copies") == std::string::npos, detour.seconds.has_value());
    return statistics().tunings;
  };
  // The script copies these tensors in 25 microseconds.
  EXPECT_EQ(tunings(100, Select::tune), 1U);
  EXPECT_EQ(tunings(100, Select::exhaustive), 2U);
  EXPECT_EQ(tunings(200, Select::tune), 2U);
}

TEST_F(CompilingTest, AnInterruptStopsEveryThread) {
  start();
  std::atomic<std::size_t> done = 0;
  std::vector<Compilation> all(100'000);
  for (std::size_t index = 0; index < all.size(); ++index) {
    all[index] = {std::to_string(index), [&] {
                    std::this_thread::sleep_for(std::chrono::milliseconds(1));
                    ++done;
                  }};
  }
  const std::function<bool()> interrupt = [] { return true; };
  const DeviceContext context{*backend, *backend, device->workspace,
                              device->engine_context->telemetry, interrupt};
  EXPECT_THROW(compile_all(context, all), Interrupted);
  EXPECT_LT(done, all.size() / 2);
}

}  // namespace
}  // namespace faltung::test
