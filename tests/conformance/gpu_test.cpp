#include <gtest/gtest.h>

#include "conformance/harness.hpp"
#include "cuda/cuda.hpp"
#include "support/expectations.hpp"
#include "support/random_problem.hpp"

namespace faltung::test {
namespace {

// Each part takes its own seeds, so that parts can run side by side.
class Part : public testing::TestWithParam<int> {
 protected:
  void check(Flavour flavour, int count, const std::vector<std::string>& must_run,
             bool with_cudnn) {
    FALTUNG_SKIP_WITHOUT_GPU();
    auto [backend, registry] = cuda::open_device(0, storeless().archive);
    if (!with_cudnn)
      std::erase_if(registry, [](const auto& one) { return one->name() == "cudnn"; });
    Harness harness(*backend, std::move(registry));
    for (int number = 0; number < count; ++number) {
      const std::uint64_t seed = GetParam() * count + number;
      harness.check(random_problem(flavour, seed), seed);
    }
    for (const std::string& name : must_run) EXPECT_GT(harness.runs_of(name), 0) << name;
  }
};

TEST_P(Part, OwnKernelsOnEveryKind) { check(Flavour::anything, 80, {"simple", "repack"}, false); }

TEST_P(Part, OwnKernelsOnDepthwise) { check(Flavour::depthwise, 20, {"depthwise"}, false); }

TEST_P(Part, CudnnOnEveryKind) { check(Flavour::anything, 30, {"repack"}, true); }

TEST_P(Part, CudnnOnTidyProblems) {
  check(Flavour::tidy, 30, {"cudnn", "pad", "split_epilogue"}, true);
}

INSTANTIATE_TEST_SUITE_P(GpuConformance, Part, testing::Range(0, 4));

}  // namespace
}  // namespace faltung::test
