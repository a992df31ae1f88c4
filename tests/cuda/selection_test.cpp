// The policies that need a real GPU: its memory, its streams and cuDNN's half accumulation.
#include <set>
#include <thread>

#include "cuda/runtime/cuda_backend.hpp"
#include "faltung/faltung.hpp"
#include "support/expectations.hpp"
#include "support/ones.hpp"
#include "support/scratch_folder.hpp"
#include "support/workbench.hpp"

namespace faltung::cuda {
namespace {

using test::Ones;
using testing::Each;

constexpr Device gpu = Device::cuda();

TEST(GpuSelection, AnAllocatorThatRunsOutLeadsToTheNextCandidate) {
  FALTUNG_SKIP_WITHOUT_GPU();
  CudaBackend caller(0, test::storeless().store_cache);
  const Problem dense = test::needing_workspace();
  bool has_room = true;
  int live = 0;
  {
    Engine engine({.allocator = {[&](std::size_t bytes, Device, Stream on) {
                                   live += has_room ? 1 : 0;
                                   return has_room ? caller.allocate(bytes, on) : nullptr;
                                 },
                                 [&](void* memory, Device) {
                                   --live;
                                   caller.release(memory);
                                 }}});
    const Ones ones(engine, dense, gpu);
    const Plan plan = engine.plan(dense, gpu);
    has_room = false;
    plan.run(ones.tensors());
    EXPECT_THAT(ones.result(), Each(test::long_sum));
    EXPECT_EQ(engine.statistics().fallbacks, 1U);
  }
  EXPECT_EQ(live, 0);
}

TEST(GpuSelection, TheDriversRefusalIsOutOfMemoryAndHarmless) {
  FALTUNG_SKIP_WITHOUT_GPU();
  CudaBackend caller(0, test::storeless().store_cache);
  Workspace workspace(caller, caller, WorkspaceLimit{.bytes = std::size_t{1} << 50U});
  EXPECT_FALSE(workspace.lease({}, std::size_t{1} << 45U, Claim::firm));
  EXPECT_TRUE(workspace.lease({}, 1000, Claim::firm));
}

TEST(GpuSelection, HostMemoryIsNoGpuTensor) {
  FALTUNG_SKIP_WITHOUT_GPU();
  Engine engine;
  const Problem problem = Problem::parse("x=1x1x64 w=1x1x3");
  const Ones ones(engine, problem, gpu);
  const Plan plan = engine.plan(problem, gpu);
  std::vector<float> host(64);
  Tensors tensors = ones.tensors();
  tensors.x = host.data();
  const auto is_refused = test::is_rejected_with("host memory or none, expected memory of cuda:0");
  EXPECT_THAT([&] { plan.run(tensors); }, is_refused);
  EXPECT_THAT([&] { plan.with_filter(host.data()); }, is_refused);
  EXPECT_THAT(
      [&] {
        engine.forward({ones.tensors().x, problem.x(), gpu}, {ones.tensors().w, problem.w(), gpu},
                       {host.data(), problem.y(), gpu});
      },
      is_refused);
  plan.run(ones.tensors());
  EXPECT_THAT(ones.result(), Each(3));
}

TEST(GpuSelection, NvidiasOverrideForbidsTf32) {
  FALTUNG_SKIP_WITHOUT_GPU();
  const Problem problem = Problem::parse("x=2x32x16x16 w=32x32x3x3 allow_tf32=1");
  EXPECT_TRUE(Engine().supports(problem, gpu, "grouped"));
  setenv("NVIDIA_TF32_OVERRIDE", "0", 1);
  Engine engine({.selection = {.mode = Select::heuristic}});
  EXPECT_FALSE(engine.supports(problem, gpu, "grouped"));
  EXPECT_LT(engine.plan(problem, gpu).verify().error, 1e-5);
  unsetenv("NVIDIA_TF32_OVERRIDE");
}

TEST(GpuSelection, BothAccumulationsRaceAndTheOutcomeIsStored) {
  FALTUNG_SKIP_WITHOUT_GPU();
  const test::ScratchFolder folder;
  const Settings stored{.store = {.folder = folder.path()}};
  const std::string text = "x=8x64x28x28 w=64x64x3x3 dtype=f16 layout=nhwc";
  const Problem problem = Problem::parse(text + " allow_half_accumulation=1");
  const std::vector<Candidate> found = Engine(stored).find(problem, gpu);
  for (const bool in_half : {false, true}) {
    const auto is_one = [&](const Candidate& one) {
      return one.seconds && one.half_accumulation == in_half;
    };
    const auto first = std::ranges::find_if(found, is_one);
    ASSERT_NE(first, found.end());
    EXPECT_EQ(Engine().supports(Problem::parse(text), gpu, to_string(*first)).supported, !in_half);
  }
  Engine later(stored);
  EXPECT_EQ(later.plan(problem, gpu).candidate().half_accumulation, found[0].half_accumulation);
  EXPECT_EQ(later.statistics().tunings, 0U);
}

TEST(GpuSelection, UnderAPinCudnnsFusedEnginesRaceItsPlainOnes) {
  FALTUNG_SKIP_WITHOUT_GPU();
  const Problem problem =
      Problem::parse("x=8x64x28x28 w=64x64x3x3 dtype=f16 layout=nhwc bias=1 activation=relu");
  std::set<std::string> timed;
  for (const Candidate& one : Engine().with({.pins = {.forward = "cudnn"}}).find(problem, gpu)) {
    if (one.seconds) timed.insert(one.algorithm);
  }
  EXPECT_THAT(timed, testing::ElementsAre("cudnn", "split_epilogue"));
}

TEST(GpuSelection, ThreadsStreamsAndDevicesShareAnEngineAndItsBudget) {
  FALTUNG_SKIP_WITHOUT_GPU();
  const Problem problem = test::needing_workspace();
  // Enough for two streams, but not for four.
  const std::size_t budget = Engine().plan(problem, gpu).candidate().workspace_bytes * 5 / 2;
  Engine engine({.selection = {Select::tune}, .workspace_limit = WorkspaceLimit{budget}});
  {
    std::array<std::jthread, 5> threads;
    for (auto& thread : threads) {
      thread = std::jthread([&, device = &thread == threads.data() ? Device::cpu() : gpu] {
        CudaBackend caller(0, test::storeless().store_cache);
        const Ones ones(engine, problem, device);
        for (int round = 0; round < 20; ++round) {
          ones.forward(engine, caller.own_stream());
          caller.synchronize(caller.own_stream());
          ASSERT_THAT(ones.result(), Each(test::long_sum));
        }
      });
    }
  }
  EXPECT_LE(engine.statistics().peak_workspace_bytes, 2 * budget);
  // The CPU's and the GPU's.
  EXPECT_EQ(engine.statistics().tunings, 2U);
}

}  // namespace
}  // namespace faltung::cuda
