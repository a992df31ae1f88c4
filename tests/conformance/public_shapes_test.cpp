// benchdnn's functional shapes on every algorithm that accepts them. `make test-huge` runs these.
#include <gtest/gtest.h>

#include <random>

#include "conformance/harness.hpp"
#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "support/expectations.hpp"
#include "support/public_shapes.hpp"

namespace faltung::test {
namespace {

// Each takes its own share of the shapes, so that they can run side by side.
class Share : public testing::TestWithParam<std::size_t> {
 public:
  static constexpr std::size_t count = 16;

 protected:
  static void check(Harness& harness, const Problem& problem, std::uint64_t seed) {
    constexpr double most_flops_in_full = 1e7;
    if (static_cast<double>(problem.flops()) <= most_flops_in_full) {
      harness.check(problem, seed);
    } else {
      harness.check_by_sample(problem, seed);
    }
  }
};

TEST_P(Share, DISABLED_OfAllShapesOnTheCpu) {
  const auto backend = cpu::make_backend();
  Harness harness(*backend, cpu::make_registry());
  for (const char* layout : {"layout=nchw", "layout=nhwc"}) {
    const auto layers = functional_shapes({.defaults = layout});
    if (!layers) GTEST_SKIP() << "FALTUNG_PUBLIC_DATA is not set";
    ASSERT_EQ(layers->size(), 3 * functional_shape_count);
    for (std::size_t at = GetParam(); at < layers->size(); at += count)
      check(harness, (*layers)[at].problem, at);
  }
  for (const char* name : {"simple", "implicit_gemm", "direct", "depthwise"})
    EXPECT_GT(harness.runs_of(name), 100) << name;
}

// Each shape compiles its own kernels, so it gets one pass, type and layout.
TEST_P(Share, DISABLED_OfAThousandShapesOnTheGpu) {
  FALTUNG_SKIP_WITHOUT_GPU();
  std::vector<std::vector<Layer>> settings;
  for (const char* text : {"dtype=bf16", "dtype=f16 layout=nhwc", "dtype=f32 allow_tf32=1",
                           "dtype=bf16 layout=nhwc", "dtype=f32 layout=nhwc"}) {
    auto layers = functional_shapes({.defaults = text});
    if (!layers) GTEST_SKIP() << "FALTUNG_PUBLIC_DATA is not set";
    settings.push_back(std::move(*layers));
  }
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  Harness harness(*backend, std::move(registry));
  for (std::uint64_t seed = GetParam(); seed < 1000; seed += count) {
    const std::vector<Layer>& layers = settings[seed % settings.size()];
    check(harness, layers[std::mt19937_64(seed)() % layers.size()].problem, seed);
  }
  EXPECT_GE(harness.runs_of("simple"), 1000 / count);
}

INSTANTIATE_TEST_SUITE_P(Huge, Share, testing::Range<std::size_t>(0, Share::count));

}  // namespace
}  // namespace faltung::test
