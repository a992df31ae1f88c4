// How the three modes choose, on the scripted device.
#include <fmt/core.h>

#include "problem/operands.hpp"
#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Optional;
using RaceTest = ScriptedTest;

std::vector<std::string> names_of(const std::vector<Candidate>& candidates) {
  std::vector<std::string> names(candidates.size());
  std::ranges::transform(candidates, names.begin(), [](const auto& one) { return to_string(one); });
  return names;
}

TEST_F(RaceTest, FindRanksByTimeAndKeepsTheReasonsOfTheRest) {
  script = {{.name = "refuses", .takes = std::not_fn(always)},
            {.name = "slow", .microseconds = 30, .workspace = 100, .deterministic = false},
            {"broken", -1},
            {"fast", 10},
            {.name = "hopeless", .least_microseconds = 500}};
  const auto found = find();
  ASSERT_THAT(names_of(found), ElementsAre("fast", "slow", "broken", "hopeless", "refuses"));
  EXPECT_THAT(found[1].seconds, Optional(DoubleNear(30e-6, 1e-9)));
  EXPECT_EQ(found[1].workspace_bytes, 100U);
  EXPECT_TRUE(found[0].deterministic);
  EXPECT_FALSE(found[1].deterministic);
  EXPECT_FALSE(found[1].estimated);
  EXPECT_EQ(found[2].reason, "it does not compile");
  EXPECT_THAT(found[3].reason, HasSubstr("not timed: estimated at 50 times"));
  EXPECT_EQ(found[4].reason, "not in the script");
}

TEST_F(RaceTest, TheBiasGradientAsASideOutputRacesTheSeparateSumAndIsChecked) {
  const auto pass_is = [](Pass pass) {
    return [pass](const Problem& problem) { return problem.pass() == pass; };
  };
  const auto pick_with_sum_of = [&](double microseconds, const Selection& selection = {}) {
    script = {{.name = "wrong",
               .microseconds = 24,
               .takes = pass_is(Pass::backward_filter),
               .bias_error = 1},
              {.name = "fused",
               .microseconds = 30,
               .takes = pass_is(Pass::backward_filter),
               .bias_error = 0},
              {.name = "plain", .microseconds = 20, .takes = pass_is(Pass::backward_filter)},
              {.name = "sum", .microseconds = microseconds, .takes = pass_is(Pass::backward_bias)}};
    for (ScriptedConfig& one : script) one.version = std::to_string(microseconds);
    splits_bias = true;
    start();
    const std::vector<float> ones(16, 1);
    std::vector<float> dw(3);
    float db = 0;
    const Problem problem = Problem::parse("backward_filter x=2x1x8 w=1x1x3 bias=1");
    const ChoicePtr choice = device->plan_cache.for_plan(problem, overlay(selection), {});
    device->run(problem, *choice,
                {.x = ones.data(), .dy = ones.data(), .out = dw.data(), .db = &db}, {});
    EXPECT_THAT(dw, testing::Each(12));
    EXPECT_EQ(db, 12);
    return to_string(choice->candidate);
  };
  EXPECT_EQ(pick_with_sum_of(20), "fused");
  EXPECT_THAT(log(), HasSubstr("barred wrong: failed the check: in db, element [0]"));
  EXPECT_EQ(pick_with_sum_of(2), "split_bias(plain)(sum)");
  EXPECT_EQ(pick_with_sum_of(20, {.pins = {.backward_filter = "plain"}}), "split_bias(plain)(sum)");
}

TEST_F(RaceTest, HeuristicFollowsTheCostModelAndTimesNothing) {
  script = {{.name = "fast", .microseconds = 10, .likely_microseconds = 50},
            {.name = "favoured", .microseconds = 30, .likely_microseconds = 20}};
  EXPECT_EQ(call({.mode = Select::heuristic}), "favoured");
  const auto found = find({.mode = Select::heuristic});
  EXPECT_THAT(names_of(found), ElementsAre("favoured", "fast"));
  EXPECT_TRUE(found[0].estimated && found[1].estimated);
  EXPECT_EQ(statistics().candidates_timed, 0U);
  EXPECT_EQ(call_log.runs["fast"], 0);
}

TEST_F(RaceTest, TimedRunsRotateOverThreeCachesOfTensorsOrAsManyAsFit) {
  script = {{"slow", 30}, {"fast", 10}};
  const Problem problem = shape(10'000);
  const auto set_bytes = static_cast<std::size_t>(operand_bytes(problem));
  const auto sets_used = [&](std::size_t cache_bytes, std::size_t capacity) {
    settings.store.folder = "";
    start();
    backend->cache_bytes = cache_bytes;
    backend->capacity = capacity;
    call_log.outputs.clear();
    EXPECT_EQ(call(problem), "fast");
    EXPECT_EQ(statistics().tunings, 1U);
    EXPECT_EQ(backend->used(), 0U);
    // Less the call's own.
    return call_log.outputs.size() - 1;
  };
  EXPECT_EQ(sets_used(0, 64 * mebibyte), 1U);
  EXPECT_EQ(sets_used(2 * set_bytes, 64 * mebibyte), 6U);
  EXPECT_EQ(sets_used(100 * set_bytes, 64 * mebibyte), 8U);
  EXPECT_EQ(sets_used(100 * set_bytes, 7 * set_bytes / 2), 3U);
}

TEST_F(RaceTest, APreparedFilterHasARankingOfItsOwn) {
  script = {{"plain", 20}, {.name = "packing", .microseconds = 30, .filter_microseconds = 15}};
  for (const std::uint64_t tunings : {2, 0}) {
    start();
    const ChoicePtr plain = device->plan_cache.for_plan(shape(8), overlay({}), {});
    const ChoicePtr prepared = device->plan_cache.for_prepared_filter(plain, shape(8), {});
    EXPECT_EQ(plain->candidate.algorithm, "plain");
    EXPECT_EQ(prepared->candidate.algorithm, "packing");
    EXPECT_THAT(prepared->candidate.seconds, Optional(DoubleNear(15e-6, 1e-8)));
    EXPECT_EQ(statistics().tunings, tunings);
  }
}

TEST_F(RaceTest, HeuristicUsesStoredResults) {
  script = {{"favoured", 30}, {"fast", 10}};
  call();
  start();
  EXPECT_EQ(call({.mode = Select::heuristic}), "fast");
  EXPECT_EQ(call(shape(9), {.mode = Select::heuristic}), "fast");
  EXPECT_EQ(call(shape(90), {.mode = Select::heuristic}), "favoured");
  EXPECT_EQ(statistics().tunings, 0U);
}

TEST_F(RaceTest, TuneDoesNotEvenCompileTheHopelessButExhaustiveTriesIt) {
  script = {{"fair", 10},
            {.name = "underrated",
             .microseconds = 5,
             .likely_microseconds = 9000,
             .least_microseconds = 900}};
  EXPECT_EQ(call(), "fair");
  EXPECT_EQ(call_log.plans["underrated"], 0);
  EXPECT_EQ(call({.mode = Select::exhaustive}), "underrated");
  start();
  EXPECT_EQ(call(), "underrated");
}

TEST_F(RaceTest, AnOutsiderIsCompiledOnlyIfRunsAreLongEnoughToRepayIt) {
  for (const double time : {20.0, 200.0}) {
    script = {{"a", time},
              {"b", time},
              {"c", time},
              {.name = "outsider", .microseconds = time / 2, .compile_seconds = 1}};
    model = fmt::format("Runs of {}", time);
    start();
    EXPECT_EQ(call() == "outsider", time == 200);
    EXPECT_EQ(call_log.plans["outsider"], time == 200 ? 1 : 0);
  }
}

TEST_F(RaceTest, ASlowCandidateRunsOnce) {
  script = {{"fast", 10}, {"glacial", 60e6}};
  call({.tuning_seconds = 1e9});
  EXPECT_EQ(call_log.runs["glacial"], 1);
}

TEST_F(RaceTest, AVendorsSlowKernelRunsOnlyOnPartsOfTheProblem) {
  const auto by_batch = [](const Problem& problem) { return double(problem.x().shape[0]) / 128; };
  script = {{.name = "vendor", .microseconds = 19e6, .size = by_batch}, {"own", 1000}};
  start();
  backend->flops = 1e6;
  const double before = backend->now();
  EXPECT_EQ(call(shape(8, "", 128), {.tuning_seconds = 1e9}), "own");
  EXPECT_LT(backend->now() - before, 19.0 / 4);
}

TEST_F(RaceTest, AVendorsKernelThatIsAsSlowOnPartsOfTheProblemStillRaces) {
  script = {{"own", 5000}, {"vendor", 4000}};
  start();
  backend->flops = 1e6;
  EXPECT_EQ(call(shape(8, "", 128)), "vendor");
  EXPECT_EQ(call_log.plans["vendor"], 3);
}

TEST_F(RaceTest, ACandidateOutOfReachOfTheFinalGetsThreeSamples) {
  script = {{"best", 1000}, {"close", 1200}, {"behind", 1300}};
  call();
  EXPECT_EQ(call_log.runs["close"], 1 + 6);
  EXPECT_EQ(call_log.runs["behind"], 1 + 3);
}

TEST_F(RaceTest, TheTimeBudgetEndsTheRace) {
  script = {{"a", 2e5}, {"b", 2e5}, {"c", 2e5}, {"d", 1e5}};
  const auto found = find({.tuning_seconds = 0.7});
  EXPECT_THAT(names_of(found), ElementsAre("a", "b", "c", "d"));
  EXPECT_THAT(found[2].reason, HasSubstr("the time for tuning ran out"));
  EXPECT_EQ(call_log.runs["d"], 0);
  EXPECT_EQ(call({.mode = Select::exhaustive, .tuning_seconds = 0}), "d");
}

TEST_F(RaceTest, AnInterruptEndsTheRaceAndLeavesNoHalfRanking) {
  script = {{"first", 30}, {"second", 10}};
  bool is_impatient = true;
  settings.interrupt = [&] { return is_impatient && call_log.runs["first"] > 0; };
  EXPECT_THROW(call(), Interrupted);
  EXPECT_EQ(call_log.runs["second"], 0);
  is_impatient = false;
  EXPECT_EQ(call(), "second");
}

TEST_F(RaceTest, AnAlgorithmIsGivenUpAfterARunOfLaggards) {
  script = {{"ours", 10}};
  for (int number = 0; number < 20; ++number)
    script.push_back({fmt::format("vendor:{}", number), 100});
  script.push_back({"last", 9});
  EXPECT_EQ(call(), "last");
  EXPECT_EQ(statistics().candidates_timed, 7U);
}

TEST_F(RaceTest, AHugeWorkspaceIsHopelessAndNeverAllocated) {
  settings.workspace_limit = {.bytes = 1024 * mebibyte};
  script = {{"lean", 10}, {"glutton", 10, 900 * mebibyte}};
  EXPECT_THAT(find()[1].reason, HasSubstr("workspace outlasts the pick"));
  EXPECT_EQ(device->workspace.usage().peak, 0U);
}

TEST_F(RaceTest, NeitherASlowStartNorABadPatchDecides) {
  script = {{"steady", 1000}, {.name = "cold", .microseconds = 950, .noise = [](int run) {
                                 return run < 2 ? 4 : 1;
                               }}};
  EXPECT_EQ(call(), "cold");
  // The device is busy with something else during all of its first turn.
  script[1].noise = [](int run) { return run < 7 ? 1.15 : 1; };
  model = "Another";
  start();
  EXPECT_EQ(call(), "cold");
}

TEST_F(RaceTest, HalfAccumulationIsRacedWhateverTheBudgetAndItsOutcomeStored) {
  for (const double half_time : {5.0, 20.0, -1.0}) {
    script = {{"vendor:a", 10},
              {"vendor:b", 11},
              {.name = "vendor:half", .microseconds = half_time, .half_accumulation = true}};
    model = fmt::format("Half in {}", half_time);
    start();
    EXPECT_EQ(find({.tuning_seconds = 0})[0].half_accumulation, half_time == 5);
    start();
    EXPECT_EQ(find()[0].half_accumulation, half_time == 5);
    EXPECT_EQ(statistics().tunings, 0U);
  }
}

TEST_F(RaceTest, ADeterministicPickIgnoresTimesAndTheStore) {
  const Problem problem = shape(8, "deterministic=1");
  script = {{.name = "atomic", .deterministic = false}, {"first", 20}, {"second", 10}};
  EXPECT_EQ(call(problem), "first");
  const auto found = device->plan_cache.list(problem, overlay({}));
  EXPECT_THAT(names_of(found), ElementsAre("first", "second", "atomic"));
  EXPECT_THAT(found[0].seconds, Optional(DoubleNear(20e-6, 1e-9)));
  start();
  EXPECT_EQ(call(problem, {.mode = Select::exhaustive}), "first");
}

TEST_F(RaceTest, AWrongCandidateIsLoggedAndBarredInEveryMode) {
  script = {{.name = "wrong", .is_wrong = always},
            {.name = "hopeless",
             .microseconds = 900,
             .likely_microseconds = 900,
             .least_microseconds = 900}};
  for (const Select mode : {Select::heuristic, Select::tune, Select::exhaustive}) {
    model = to_string(mode);
    start();
    EXPECT_EQ(call({.mode = mode}), "hopeless");
    EXPECT_THAT(log(), HasSubstr("barred wrong: failed the check: element [0, 0, 0]"));
    EXPECT_EQ(statistics().barred, 1U);
    start();
    EXPECT_EQ(call({.mode = Select::exhaustive}), "hopeless");
    EXPECT_EQ(call_log.runs["wrong"], 0);
  }
}

TEST_F(RaceTest, ADeviceThatForbidsTf32RunsAsIfItWereNotAllowed) {
  script = {{.name = "tf32", .takes = [](const Problem& p) { return p.options().math.allow_tf32; }},
            {"f32", 30}};
  EXPECT_EQ(call(shape(8, "allow_tf32=1")), "tf32");
  start();
  backend->forbids_tf32 = true;
  EXPECT_EQ(call(shape(8, "allow_tf32=1")), "f32");
}

TEST_F(RaceTest, NoRightCandidateIsAnError) {
  script = {{.name = "wrong", .is_wrong = always}};
  EXPECT_THAT([&] { call(); }, testing::ThrowsMessage<Error>(HasSubstr("wrong: failed the check")));
}

TEST_F(RaceTest, TuningLeavesTheOldOutputToTheOneRealRun) {
  script = {{"a", 20}, {"b", 10}};
  EXPECT_EQ(call(shape(8, "beta=2")), "b");
}

}  // namespace
}  // namespace faltung::test
