// Settings through the public interface and the environment, on each real device.
#include <omp.h>

#include <cstdlib>

#include "faltung/faltung.hpp"
#include "store/location.hpp"
#include "support/devices.hpp"
#include "support/expectations.hpp"
#include "support/ones.hpp"
#include "support/scratch_folder.hpp"

namespace faltung::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class SettingsTest : public OnEachDevice {
 protected:
  // A larger team would wait for cores on a busy machine, and its rankings would not be final.
  SettingsTest() { omp_set_num_threads(1); }
  ~SettingsTest() override { omp_set_num_threads(threads); }

  const int threads = omp_get_max_threads();
  const Device device = GetParam();
  const Problem problem = needing_workspace();
  const ScratchFolder folder;
  const Settings stored{.store = {.folder = folder.path()}};
};

TEST_P(SettingsTest, ASecondEngineTimesAndCompilesNothing) {
  const std::vector problems{
      problem, Problem::parse("x=8x64x28x28 w=64x1x5x5 groups=64 dtype=bf16 layout=nhwc"),
      // cuDNN compiles its best engine for this one.
      Problem::parse(
          "backward_filter x=32x96x28x28 w=96x1x3x3 groups=96 pad=1 dtype=bf16 layout=nhwc")};
  Engine first(stored);
  Engine second(stored);
  for (const Problem& one : problems) {
    const std::string pick = to_string(first.plan(one, device).candidate());
    const Plan plan = second.plan(one, device);
    EXPECT_EQ(to_string(plan.candidate()), pick);
    EXPECT_EQ(plan.verify().reason, "");
  }
  EXPECT_EQ(first.statistics().compilations > 0, device != Device::cpu());
  EXPECT_EQ(second.statistics().candidates_timed, 0U);
  EXPECT_EQ(second.statistics().compilations, 0U);
}

TEST_P(SettingsTest, ANearShapeIsRightWithoutTuningAndFindStillTimesIt) {
  Engine engine;
  engine.plan(problem, device);
  const std::uint64_t tunings = engine.statistics().tunings;
  const Problem near = Problem::parse("x=5x1024x7x6 w=32x1024x3x3 allow_transforms=0");
  const Plan plan = engine.plan(near, device);
  EXPECT_TRUE(plan.candidate().estimated);
  EXPECT_EQ(plan.verify().reason, "");
  EXPECT_EQ(engine.statistics().tunings, tunings);
  EXPECT_FALSE(engine.find(near, device).at(0).estimated);
  EXPECT_FALSE(engine.plan(near, device).candidate().estimated);
}

TEST_P(SettingsTest, ABudgetHoldsAndZeroGivesAnAnswer) {
  const std::size_t wanted = Engine().plan(problem, device).candidate().workspace_bytes;
  ASSERT_GT(wanted, 0U);
  for (const std::size_t budget : {std::size_t{0}, wanted - 1}) {
    Engine engine({.workspace_limit = WorkspaceLimit{budget}});
    const Ones ones(engine, problem, device);
    ones.forward(engine);
    EXPECT_THAT(ones.result(), Each(long_sum));
    EXPECT_LE(engine.statistics().peak_workspace_bytes, budget);
  }
}

TEST_P(SettingsTest, WithChangesOneCallAndSharesTheRest) {
  Engine engine({.time_runs = true});
  const Ones ones(engine, problem, device);
  Engine pinned = engine.with({.pins = {.forward = "simple"}});
  ones.forward(pinned);
  EXPECT_THAT(ones.result(), Each(long_sum));
  EXPECT_EQ(engine.statistics().workspace_bytes, 0U);
  EXPECT_GT(engine.statistics().computing_seconds, 0);
  engine.plan(problem, device);
  ones.forward(engine);
  EXPECT_GT(pinned.statistics().workspace_bytes, 0U);
  engine.reset();
  EXPECT_EQ(pinned.statistics().workspace_bytes, 0U);
}

TEST_P(SettingsTest, EveryListedNameIsSupportedAndPinsItsCandidate) {
  Engine engine;
  for (const Candidate& candidate : engine.find(problem, device)) {
    const std::string name = to_string(candidate);
    if (!candidate.seconds) continue;
    EXPECT_TRUE(engine.supports(problem, device, name)) << name;
    try {
      const Plan plan = engine.with({.pins = {name}, .strict = true}).plan(problem, device);
      EXPECT_EQ(to_string(plan.candidate()), name);
    } catch (const Error& error) {
      // Only a winner has been checked.
      EXPECT_THAT(error.what(), testing::ContainsRegex("cudnn[^\n]*: failed the check"));
    }
  }
  EXPECT_THAT(engine.supports(problem, device, "magic").reason, HasSubstr("simple"));
}

TEST_P(SettingsTest, APlanRunsInTheCallersWorkspace) {
  Engine engine;
  const Plan plan = engine.plan(problem, device);
  const Ones ones(engine, problem, device);
  const std::size_t bytes = plan.candidate().workspace_bytes;
  const Buffer scratch = engine.allocate(bytes, device);
  plan.run_in(scratch.data(), bytes, ones.tensors());
  EXPECT_THAT(ones.result(), Each(long_sum));
  EXPECT_EQ(engine.statistics().workspace_bytes, 0U);
  EXPECT_THAT([&] { plan.run_in(scratch.data(), bytes - 1, ones.tensors()); },
              is_rejected_with("expected at least"));
  EXPECT_THAT([&] { plan.run_in(static_cast<char*>(scratch.data()) + 16, bytes, ones.tensors()); },
              is_rejected_with("aligned to 16 bytes"));
  EXPECT_THAT([&] { plan.run_in(ones.tensors().out, bytes, ones.tensors()); },
              is_rejected_with("the workspace overlaps"));
}

TEST_P(SettingsTest, DeterministicResultsRepeatAcrossEnginesAndModes) {
  const Problem gradient =
      Problem::parse("backward_filter x=16x24x30x30 w=24x24x3x3 deterministic=1");
  std::vector<float> values(gradient.x().element_count());
  for (std::size_t at = 0; at < values.size(); ++at)
    values[at] = 1 / static_cast<float>(1 + at % 97);
  std::vector<std::pair<std::string, std::vector<float>>> outcomes;
  for (const Select mode : {Select::tune, Select::exhaustive, Select::heuristic}) {
    Engine engine = Engine(stored).with({mode});
    Buffer in = engine.allocate(values.size() * sizeof(float), device);
    in.upload(values.data());
    auto& [pick, result] = outcomes.emplace_back("", gradient.w().element_count());
    const Buffer out = engine.allocate(result.size() * sizeof(float), device);
    const Plan plan = engine.plan(gradient, device);
    plan.run({.x = in.data(), .dy = in.data(), .out = out.data()});
    out.download(result.data());
    pick = to_string(plan.candidate());
    for (const Candidate& candidate : engine.find(gradient, device))
      EXPECT_TRUE(candidate.deterministic);
  }
  EXPECT_THAT(outcomes, Each(outcomes.front()));
}

INSTANTIATE_TEST_SUITE_P(On, SettingsTest, OnEachDevice::all(), OnEachDevice::name_of);

TEST(Settings, TheEnvironmentFillsWhatIsUnset) {
  const Problem problem = Problem::parse("x=2x16x20x20 w=16x16x3x3");
  setenv("FALTUNG_SELECT", "heuristic", 1);
  setenv("FALTUNG_WORKSPACE_LIMIT", "0", 1);
  const Candidate inherited = Engine().plan(problem).candidate();
  EXPECT_TRUE(inherited.estimated);
  EXPECT_EQ(inherited.workspace_bytes, 0U);
  Engine given({.selection = {Select::tune}, .workspace_limit = WorkspaceLimit()});
  EXPECT_FALSE(given.plan(problem).candidate().estimated);
  EXPECT_GT(given.statistics().peak_workspace_bytes, 0U);
}

TEST(Settings, TheStoreIsWhereTheEnvironmentSays) {
  setenv("FALTUNG_STORE", "/a:/b", 1);
  EXPECT_EQ(locate_store({}).folder, "/a");
  EXPECT_THAT(locate_store({.read_only = {"/c"}}).read_only, ElementsAre("/c", "/b"));
  EXPECT_THAT(locate_store({.folder = "/d"}).read_only, ElementsAre());
  setenv("FALTUNG_STORE", ":/b", 1);
  setenv("XDG_CACHE_HOME", "/cache", 1);
  EXPECT_EQ(locate_store({}).folder, "/cache/faltung");
  unsetenv("XDG_CACHE_HOME");
  EXPECT_THAT(locate_store({}).folder.string(),
              testing::AnyOf("", testing::EndsWith("/.cache/faltung")));
}

TEST(Settings, WorkspaceLimitsParse) {
  EXPECT_EQ(WorkspaceLimit::parse("0").bytes, 0U);
  EXPECT_EQ(WorkspaceLimit::parse("1.5 GiB").bytes, std::size_t{3} << 29U);
  EXPECT_EQ(WorkspaceLimit::parse("512m").bytes, std::size_t{512} << 20U);
  EXPECT_EQ(WorkspaceLimit::parse("10%").share_of_free, 0.1);
  EXPECT_EQ(WorkspaceLimit::parse("50%-1K").reserve_bytes, 1024U);
  for (const char* text : {"", "-1", "lots", "1X", "101%", "5%-", "1e30", "nan", "inf", "M"}) {
    EXPECT_THAT([&] { WorkspaceLimit::parse(text); }, is_rejected_with("expected bytes")) << text;
  }
}

TEST(Settings, BadOnesAreRefused) {
  const auto opening = [](const Settings& settings) {
    return [=] { const Engine engine(settings); };
  };
  EXPECT_THAT(opening({.selection = {.tuning_seconds = -1}}),
              is_rejected_with("tuning_seconds is -1"));
  EXPECT_THAT(opening({.workspace_limit = WorkspaceLimit{.share_of_free = 2}}),
              is_rejected_with("share_of_free is 2"));
  EXPECT_THAT(opening({.allocator = {.release = [](void*, Device) {}}}), is_rejected_with("both"));
  EXPECT_THAT(opening({.warmup_calls = -1}), is_rejected_with("warmup_calls is -1"));
  EXPECT_THAT(opening({.max_plans = 0}), is_rejected_with("max_plans is 0"));
}

}  // namespace
}  // namespace faltung::test
