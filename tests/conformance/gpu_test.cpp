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

TEST_P(Part, OwnKernelsOnDepthwiseFiltersInPlace) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, storeless().archive);
  const Algorithm& depthwise = **std::ranges::find(registry, "depthwise", &Algorithm::name);
  const std::array types{"bf16", "f32", "f16", "f64"};
  const std::map<std::string, std::string> tilings{
      {"forward x=2x12x9x10 w=12x1x3x3 groups=12 pad=1 bias=1", "channels=2,tile=2x4,taps=3x3"},
      {"forward x=2x6x40 w=6x1x4 groups=6 pad=3:0 flip=1", "channels=2,tile=1x4,taps=1x4"},
      {"backward_data x=2x12x9x10 w=12x1x2x3 groups=12 stride=2", "channels=2,tile=2x2,taps=2x3"},
      {"backward_data x=1x3x9x10 w=3x1x5x5 groups=3 pad=2 flip=1", "channels=1,tile=2x1,taps=5x5"}};
  for (const auto& [fields, tiling] : tilings) {
    SCOPED_TRACE(fields);
    const Problem problem = Problem::parse(fields + " layout=nhwc dtype=" + types.at(GetParam()));
    const std::optional<Config> config = depthwise.find_config(problem, tiling + ",in_place");
    if (!config) FAIL() << "it has no such config";
    const ExecutablePtr plan = depthwise.plan(problem, *config, {});
    EXPECT_EQ(plan->workspace_bytes(), 0U);
    EXPECT_EQ(find_fault(*backend, problem, *plan, 0), "");
  }
}

TEST_P(Part, CudnnOnEveryKind) { check(Flavour::anything, 30, {"repack"}, true); }

TEST_P(Part, CudnnOnTidyProblems) {
  check(Flavour::tidy, 30, {"cudnn", "pad", "split_epilogue"}, true);
}

INSTANTIATE_TEST_SUITE_P(GpuConformance, Part, testing::Range(0, 4));

}  // namespace
}  // namespace faltung::test
