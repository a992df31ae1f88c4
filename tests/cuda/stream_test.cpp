#include <atomic>
#include <cmath>
#include <thread>

#include "cuda/runtime/cuda_backend.hpp"
#include "cuda/runtime/inspector.hpp"
#include "faltung/faltung.hpp"
#include "runtime/memory.hpp"
#include "support/expectations.hpp"
#include "support/workbench.hpp"

namespace faltung::cuda {
namespace {

// A graph holds only what was queued on the capturing stream. Work that went anywhere else would
// run at once, and be missing when the graph is replayed.
TEST(GpuStream, EveryCandidateRunsOnTheCallersStreamAlone) {
  FALTUNG_SKIP_WITHOUT_GPU();
  Engine engine({.selection = {.mode = Select::exhaustive}});
  CudaBackend caller(0, test::storeless().store_cache);
  const auto filled = [&](std::int64_t count, float value) {
    Buffer buffer = engine.allocate(count * sizeof(float), Device::cuda());
    buffer.upload(std::vector(count, value).data());
    return buffer;
  };
  for (const char* fields : {"", "pad=0:-1"}) {
    const Problem problem = Problem::parse(
        std::string("x=1x8x6x6 w=8x1x3x3 groups=8 layout=nhwc allow_transforms=0 ") + fields);
    const Buffer x = filled(problem.x().element_count(), 2);
    const Buffer w = filled(problem.w().element_count(), 3);
    for (const Candidate& candidate : engine.find(problem, Device::cuda())) {
      if (!candidate.seconds) continue;
      SCOPED_TRACE(candidate.algorithm + candidate.config);
      const Plan plan = engine.plan(problem, Device::cuda(), candidate);
      std::vector<float> result(problem.y().element_count(), NAN);
      Buffer y = filled(std::ssize(result), 0);
      const Work work = [&](Stream stream) {
        plan.run({.x = x.data(), .w = w.data(), .out = y.data()}, stream);
      };
      work(caller.own_stream());
      caller.synchronize(caller.own_stream());
      const Replay replay = caller.record(work);
      y.upload(result.data());
      replay();
      y.download(result.data());
      EXPECT_THAT(result, testing::Each(54));
    }
  }
}

// Loading a kernel and freeing memory wait for every stream, also for one that a timing holds.
TEST(GpuStream, AHeldStreamMeetsOtherThreadsLoadsAndFrees) {
  FALTUNG_SKIP_WITHOUT_GPU();
  CudaBackend backend(0, test::compiled_kernels());
  const Memory memory(backend, 512);
  std::atomic<int> meetings = 0;
  const auto meet = [&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++meetings) {
      CudaBackend other(0, test::compiled_kernels());
      other.gpu().load(inspection_kernel());
      const Memory freed(other, 1 << 22);
    }
  };
  const Replay replay = backend.record_as_calls(
      [&](Stream stream) { backend.queue_copy(memory.data(), memory.data() + 256, 256, stream); },
      backend.own_stream());
  const std::array others{std::jthread(meet), std::jthread(meet)};
  while (meetings < 50) EXPECT_GT(replay().seconds, 0);
}

}  // namespace
}  // namespace faltung::cuda
