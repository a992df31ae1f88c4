// The check's view of results on a GPU, beside the same on the host.
#include <limits>

#include "cpu/cpu.hpp"
#include "cuda/runtime/cuda_backend.hpp"
#include "planner/verify/results.hpp"
#include "support/expectations.hpp"
#include "support/workbench.hpp"

namespace faltung::cuda {
namespace {

TEST(GpuInspector, SeesWhatTheHostSees) {
  FALTUNG_SKIP_WITHOUT_GPU();
  CudaBackend gpu(0, test::storeless().store_cache);
  const std::unique_ptr<Backend> host = cpu::make_backend();
  ASSERT_NE(gpu.inspector(), nullptr);
  constexpr double nan = std::numeric_limits<double>::quiet_NaN();
  for (const std::string dtype : {"f64", "f32", "f16", "bf16"}) {
    const Problem problem = Problem::parse("x=3x5x70001 w=1x5x1 dtype=" + dtype);
    std::vector<std::vector<double>> seen;
    for (Backend* backend : {static_cast<Backend*>(&gpu), host.get()}) {
      TestTensors tensors(*backend, *backend, problem, 1);
      const TestTensor& x = tensors.operand(Operand::x);
      tensors.spoil(Operand::x, {0, 0, 0}, nan);
      tensors.spoil(Operand::x, {0, 0, 1}, -nan);
      tensors.spoil(Operand::x, {2, 4, 70000}, nan);
      tensors.spoil(Operand::x, {1, 0, 0}, infinity);
      tensors.spoil(Operand::x, {1, 0, 7}, -infinity);
      std::vector<std::int64_t> offsets;
      for (std::int64_t at = 7; at < 1'000'000; at += 7) offsets.push_back(x.origin + at + 5);
      offsets.push_back(x.offset_of({1, 0, 7}));
      EXPECT_EQ(Results(*backend, x).count_nans(), 3) << dtype;
      EXPECT_EQ(Results(*backend, tensors.output()).count_nans(), 3 * 70001) << dtype;
      seen.push_back(Results(*backend, x).at(offsets));
    }
    EXPECT_TRUE(seen[0] == seen[1]) << dtype;
    EXPECT_EQ(seen[0].back(), -infinity);
  }
}

}  // namespace
}  // namespace faltung::cuda
