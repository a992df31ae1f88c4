#include <cmath>

#include "cuda/runtime/cuda_backend.hpp"
#include "faltung/faltung.hpp"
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

}  // namespace
}  // namespace faltung::cuda
