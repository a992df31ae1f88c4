// An engine under a caller's CUDA graph capture.
#include <thread>

#include "cuda/runtime/cuda_backend.hpp"
#include "faltung/faltung.hpp"
#include "support/expectations.hpp"
#include "support/ones.hpp"
#include "support/workbench.hpp"

namespace faltung::cuda {
namespace {

using test::Ones;
using testing::Each;
using Graph = std::shared_ptr<CUgraphExec_st>;

class GpuGraph : public testing::Test {
 protected:
  void SetUp() override {
    FALTUNG_SKIP_WITHOUT_GPU();
    caller = std::make_unique<CudaBackend>(0, test::storeless().store_cache);
    scope = std::make_unique<Context::Scope>(caller->context());
    stream = caller->own_stream();
  }

  // In the strictest mode, where any thread's allocation or wait spoils the graph.
  Graph capture(const std::function<void()>& work) const {
    check(driver().cuStreamBeginCapture(native(stream), CU_STREAM_CAPTURE_MODE_GLOBAL), "begin");
    EXPECT_NO_THROW(work());
    CUgraph graph = nullptr;
    check(driver().cuStreamEndCapture(native(stream), &graph), "end");
    CUgraphExec instance = nullptr;
    check(driver().cuGraphInstantiateWithFlags(&instance, graph, 0), "prepare");
    driver().cuGraphDestroy(graph);
    return {instance, driver().cuGraphExecDestroy};
  }

  void replay(const Graph& graph) const {
    check(driver().cuGraphLaunch(graph.get(), native(stream)), "launch");
    caller->synchronize(stream);
  }

  const Device gpu = Device::cuda();
  const Problem dense = test::needing_workspace();
  const Problem depthwise =
      Problem::parse("x=4x32x40x40 w=32x1x8x8 groups=32 layout=nhwc allow_transforms=0");
  std::unique_ptr<CudaBackend> caller;
  std::unique_ptr<Context::Scope> scope;
  Stream stream;
};

TEST_F(GpuGraph, NewProblemsAreCapturedWithoutTimingAndTunedLater) {
  Engine engine({.time_runs = true});
  const Ones first(engine, depthwise, gpu);
  const Ones second(engine, dense, gpu);
  const Graph graph = capture([&] {
    first.forward(engine, stream);
    engine.plan(dense, gpu, stream).run(second.tensors(), stream);
  });
  EXPECT_EQ(engine.statistics().candidates_timed, 0U);
  EXPECT_THAT(second.result(), Each(testing::IsNan()));
  replay(graph);
  EXPECT_THAT(first.result(), Each(64));
  EXPECT_THAT(second.result(), Each(test::long_sum));
  first.forward(engine, stream);
  engine.wait();
  EXPECT_GT(engine.statistics().candidates_timed, 0U);
}

TEST_F(GpuGraph, ACaptureAfterOneCallTunesWhatIsPending) {
  Engine engine;
  const Ones first(engine, depthwise, gpu);
  const Ones second(engine, dense, gpu);
  const auto both = [&] {
    first.forward(engine, stream);
    second.forward(engine, stream);
  };
  both();
  EXPECT_EQ(engine.statistics().pending, 2U);
  caller->synchronize(stream);
  first.result();
  second.result();
  const Graph graph = capture(both);
  EXPECT_EQ(engine.statistics().pending, 0U);
  EXPECT_GE(engine.statistics().tunings, 2U);
  EXPECT_THAT(second.result(), Each(testing::IsNan()));
  replay(graph);
  EXPECT_THAT(first.result(), Each(64));
  EXPECT_THAT(second.result(), Each(test::long_sum));
}

TEST_F(GpuGraph, ItsWorkspaceAndKernelsOutliveResetAndTheEngine) {
  Engine owner;
  const Ones first(owner, depthwise, gpu);
  const Ones second(owner, dense, gpu);
  Graph graph;
  {
    Engine engine;
    const auto both = [&] {
      first.forward(engine, stream);
      second.forward(engine, stream);
    };
    both();
    graph = capture(both);
    engine.reset();
    EXPECT_GT(engine.statistics().workspace_bytes, 0U);
  }
  caller->synchronize(stream);
  first.result();
  second.result();
  replay(graph);
  EXPECT_THAT(first.result(), Each(64));
  EXPECT_THAT(second.result(), Each(test::long_sum));
}

TEST_F(GpuGraph, ItsWorkspaceGoesAfterIt) {
  Engine engine;
  const Ones ones(engine, dense, gpu);
  Graph graph = capture([&] { ones.forward(engine, stream); });
  replay(graph);
  graph.reset();
  for (int waits = 0; waits < 2000 && engine.statistics().workspace_bytes > 0; ++waits) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    engine.reset();
  }
  EXPECT_GT(engine.statistics().peak_workspace_bytes, 0U);
  EXPECT_EQ(engine.statistics().workspace_bytes, 0U);
}

TEST_F(GpuGraph, APreparedFilterComesBeforeTheCaptureAndMayOutliveItsPlan) {
  Engine engine;
  const Ones ones(engine, depthwise, gpu);
  const Plan plan = engine.plan(depthwise, gpu);
  Tensors tensors = ones.tensors();
  const void* const w = std::exchange(tensors.w, nullptr);
  std::optional<Plan> prepared = plan.with_filter(w, stream);
  const Graph graph = capture([&] {
    EXPECT_THAT([&] { plan.with_filter(w, stream); }, test::is_rejected_with("capturing"));
    prepared->run(tensors, stream);
  });
  prepared.reset();
  replay(graph);
  EXPECT_THAT(ones.result(), Each(64));
}

TEST_F(GpuGraph, AnotherThreadMayTuneMeanwhile) {
  Engine engine;
  const Ones ones(engine, depthwise, gpu);
  const Problem other = Problem::parse("x=4x64x20x20 w=64x64x3x3 dtype=f32 allow_tf32=1");
  const Ones others(engine, other, gpu);
  CudaBackend second(0, test::storeless().store_cache);
  const Graph graph = capture([&] {
    ones.forward(engine, stream);
    std::jthread([&] {
      EXPECT_NO_THROW(engine.plan(dense, gpu));
      EXPECT_NO_THROW(do {
        others.forward(engine, second.own_stream());
      } while (engine.statistics().pending > 0));
    }).join();
  });
  EXPECT_GT(engine.statistics().tunings, 1U);
  replay(graph);
  EXPECT_THAT(ones.result(), Each(64));
}

}  // namespace
}  // namespace faltung::cuda
