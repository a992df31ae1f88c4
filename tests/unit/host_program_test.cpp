// The engine inside someone's program: forks, calls from callbacks, and changing thread counts.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <set>
#include <thread>

#include "cpu/cpu.hpp"
#include "engine/algorithm_names.hpp"
#include "faltung/faltung.hpp"
#include "runtime/threads.hpp"
#include "support/expectations.hpp"
#include "support/ones.hpp"
#include "support/scratch_folder.hpp"

namespace faltung::test {
namespace {

constexpr Device host = Device::cpu();

Problem layer_with(int channels) {
  return Problem::parse("x=1x16x24x24 w=" + std::to_string(channels) + "x16x3x3");
}

bool holds_sums(const Ones& ones) {
  return std::ranges::all_of(ones.result(), [](float sum) { return sum == 144; });
}

bool convolves(Engine& engine, int channels) {
  const Ones ones(engine, layer_with(channels), host);
  ones.forward(engine);
  return holds_sums(ones);
}

// A child that hangs is ended by its alarm.
bool succeeds_in_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(work() ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST(Fork, AChildUsesTheEngineAndThePlansOfItsParent) {
  std::optional<Engine> engine(Settings{.selection = {.mode = Select::heuristic}});
  const Ones ones(*engine, layer_with(16), host);
  std::optional<Plan> plan = engine->plan(layer_with(16), host);
  plan->run(ones.tensors());
  ASSERT_TRUE(holds_sums(ones));
  const std::function<bool()> uses_both = [&] {
    plan->run(ones.tensors());
    return holds_sums(ones) && convolves(*engine, 16) && convolves(*engine, 8);
  };
  EXPECT_TRUE(succeeds_in_child([&] {
    const bool is_right = uses_both() && succeeds_in_child(uses_both);
    plan.reset();
    engine.reset();
    return is_right;
  }));
  EXPECT_TRUE(uses_both());
}

TEST(Fork, WhileAnotherThreadIsChoosing) {
  std::promise<void> choosing;
  std::promise<void> forked;
  std::atomic<bool> has_waited = false;
  Engine engine({.interrupt = [&] {
    if (has_waited.exchange(true)) return false;
    choosing.set_value();
    forked.get_future().wait();
    return false;
  }});
  auto tuning = std::async(std::launch::async, [&] { return convolves(engine, 4); });
  choosing.get_future().wait();
  EXPECT_TRUE(succeeds_in_child([&] { return convolves(engine, 4); }));
  forked.set_value();
  EXPECT_TRUE(tuning.get());
}

TEST(Callbacks, MayConvolveWithTheEngineThatCallsThem) {
  std::optional<Engine> engine;
  std::map<std::string, bool> results;
  const auto once = [&](const std::string& name) {
    if (!results.emplace(name, false).second) return;
    results[name] = convolves(*engine, 1 + static_cast<int>(results.size())) &&
                    engine->statistics().selections == 1;
  };
  engine.emplace(Settings{
      .allocator = {[&](std::size_t bytes, Device, Stream) {
                      once("allocator");
                      return operator new(bytes, std::align_val_t{256});
                    },
                    [](void* memory, Device) { operator delete(memory, std::align_val_t{256}); }},
      .log = [&](std::string_view) { once("log"); },
      .interrupt =
          [&] {
            once("interrupt");
            EXPECT_THROW(engine->reset(), Error);
            return false;
          }});
  EXPECT_TRUE(convolves(*engine, 1));
  EXPECT_EQ(results,
            (std::map<std::string, bool>{{"allocator", true}, {"interrupt", true}, {"log", true}}));
}

// Each thread has workspace of its own, so that tells how many a run was planned for.
class ThreadCount : public testing::Test {
 protected:
  void SetUp() override {
    if (usable_cores() < 2) GTEST_SKIP() << "it needs two cores";
    omp_set_num_threads(2);
  }
  void TearDown() override { omp_set_num_threads(usual); }

  template <class Work>
  static void inside_a_region(const Work& work) {
#pragma omp parallel
    if (omp_get_thread_num() == 0) work();
  }

  void expect_growth_with(const std::function<void()>& run) {
    inside_a_region(run);
    const std::size_t narrow = engine.statistics().workspace_bytes;
    EXPECT_TRUE(holds_sums(ones));
    run();
    EXPECT_GT(engine.statistics().workspace_bytes, narrow);
    EXPECT_TRUE(holds_sums(ones));
  }

  const int usual = omp_get_max_threads();
  Engine engine{{.selection = {.mode = Select::heuristic, .pins = {.forward = "implicit_gemm"}}}};
  const Problem problem = Problem::parse("x=8x16x64x64 w=8x16x3x3");
  const Ones ones{engine, problem, host};
};

TEST_F(ThreadCount, ACallFollowsIt) {
  expect_growth_with([&] { ones.forward(engine); });
}

TEST_F(ThreadCount, ARaceHasPlansForAllOfThem) {
  Engine racing({.selection = {.mode = Select::exhaustive, .pins = {.forward = "direct"}},
                 .store = {.folder = ""}});
  const Candidate winner = racing.plan(problem, host).candidate();
  EXPECT_GT(racing.statistics().candidates_timed, 1U);
  const Plan again = engine.with({.pins = {.forward = to_string(winner)}}).plan(problem, host);
  EXPECT_EQ(winner.workspace_bytes, again.candidate().workspace_bytes);
}

TEST_F(ThreadCount, APlanFollowsIt) {
  std::unique_ptr<Plan> plan;
  inside_a_region([&] { plan = std::make_unique<Plan>(engine.plan(problem, host)); });
  expect_growth_with([&] { plan->run(ones.tensors()); });
  // The workspace that the plan has asked for still does.
  const Buffer workspace = engine.allocate(plan->candidate().workspace_bytes, host);
  plan->run_in(workspace.data(), workspace.size(), ones.tensors());
  EXPECT_TRUE(holds_sums(ones));
}

TEST_F(ThreadCount, APlanWithItsOwnFilterFollowsIt) {
  std::optional<Plan> plan;
  inside_a_region([&] { plan = engine.plan(problem, host).with_filter(ones.tensors().w); });
  expect_growth_with([&] { plan.value().run({.x = ones.tensors().x, .out = ones.tensors().out}); });
}

TEST(ThreadPool, NoThreadStartsBetweenLayersOfOtherSizes) {
  const TeamSizeScope eight(8);
  Engine engine({.selection = {.mode = Select::heuristic}});
  const Ones small(engine, Problem::parse("x=1x16x14x14 w=16x16x3x3"), host);
  const Ones large(engine, Problem::parse("x=1x32x30x30 w=32x32x3x3"), host);
  const auto threads_after_both = [&] {
    small.forward(engine);
    large.forward(engine);
    std::set<std::filesystem::path> threads;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task"))
      threads.insert(entry.path());
    return threads;
  };
  const auto before = threads_after_both();
  EXPECT_THAT(threads_after_both(), testing::IsSubsetOf(before));
}

TEST(CpuQuota, IsTheLeastOfAnyGroupAboveOursRoundedUp) {
  const auto quota_with = [](const std::map<std::string, std::string>& files) {
    const ScratchFolder root;
    for (const auto& [name, contents] : files) {
      std::filesystem::create_directories(std::filesystem::path(root / name).parent_path());
      std::ofstream(root / name) << contents;
    }
    return cpu_quota(root.path());
  };
  EXPECT_EQ(quota_with({{"proc/self/cgroup", "0::/pod/job\n"},
                        {"sys/fs/cgroup/pod/job/cpu.max", "max 100000\n"},
                        {"sys/fs/cgroup/pod/cpu.max", "250000 100000\n"},
                        {"sys/fs/cgroup/cpu.max", "800000 100000\n"}}),
            3);
  EXPECT_EQ(quota_with({{"proc/self/cgroup", "4:cpuset:/other\n3:cpu,cpuacct:/docker/box\n"},
                        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n"},
                        {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            1);
  EXPECT_GT(quota_with({{"proc/self/cgroup", "3:cpu:/\n"},
                        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                        {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            100'000);
}

TEST(AlgorithmNames, AnUnknownOneIsRefusedWithTheRealOnes) {
  EXPECT_THAT([] { Engine({.selection = {.pins = {.forward = "winogard"}}}); },
              is_rejected_with("'winogard'", "winograd"));
  EXPECT_THAT([] { Engine().with({.pins = {.backward_data = "pad(cudn)"}}); },
              is_rejected_with("'cudn'", "cudnn"));
  for (const auto& algorithm : cpu::make_registry())
    EXPECT_THAT(algorithm_names, testing::Contains(algorithm->name()));
}

}  // namespace
}  // namespace faltung::test
