// Layers for the GPU kernels that random problems seldom reach.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include "conformance/harness.hpp"
#include "cuda/cuda.hpp"
#include "support/expectations.hpp"
#include "support/gpu_layers.hpp"
#include "support/named_algorithm.hpp"

namespace faltung::test {
namespace {

// Each part has its own type, and takes each layer in turn with it.
class Family : public testing::TestWithParam<int> {
 protected:
  static void check(std::string_view name, const std::array<const char*, 4>& kinds) {
    FALTUNG_SKIP_WITHOUT_GPU();
    auto [backend, registry] = cuda::open_device(0, compiled_kernels());
    const Algorithm& algorithm = named(registry, name);
    for (std::uint64_t seed = 0; const PinnedLayer& layer : pinned_layers()) {
      if (layer.algorithm != name) continue;
      const Problem problem =
          Problem::parse(fmt::format("{} {}", layer.fields, kinds.at(GetParam())));
      if (problem.dtype() == DType::f32 && !takes_f32(name, layer.fields)) continue;
      SCOPED_TRACE(fmt::format("{} {}", to_string(problem), layer.config));
      if (algorithm.offer(problem).refusal.ends_with("sm_90")) GTEST_SKIP() << "it needs sm_90";
      const std::optional<Config> config = algorithm.find_config(problem, layer.config);
      ASSERT_TRUE(config);
      EXPECT_EQ(find_fault(*backend, problem, *algorithm.plan(problem, *config, {}), seed++), "");
    }
  }
};

constexpr std::array tensor_core_kinds{"dtype=bf16", "dtype=f16 layout=nhwc", "allow_tf32=1",
                                       "allow_tf32=1 layout=nhwc"};

TEST_P(Family, OwnKernelsOnStackedTaps) { check("stacked", tensor_core_kinds); }

TEST_P(Family, OwnKernelsOnBandsWithChannelsLast) {
  check("banded",
        {"dtype=bf16 layout=nhwc", "dtype=f16 layout=nhwc", "dtype=bf16 layout=nhwc beta=-1 flip=1",
         "dtype=f16 layout=nhwc alpha=2 beta=1 filter=hwio"});
}

TEST_P(Family, OwnKernelsOnEveryTileThatGathers) { check("implicit_mma", tensor_core_kinds); }

TEST_P(Family, OwnKernelsOnOverlappingPatches) {
  check("overlap_add",
        {"dtype=bf16", "dtype=f16 layout=nhwc flip=1", "dtype=f32", "allow_tf32=1 layout=nhwc"});
}

INSTANTIATE_TEST_SUITE_P(GpuConformance, Family, testing::Range(0, 4));

TEST(GpuFft, AFilterOfOverAHundredThousandTaps) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  std::erase_if(registry, [](const auto& one) { return one->name() != "fft"; });
  Harness harness(*backend, std::move(registry));
  harness.check_by_sample(Problem::parse("x=1x1x140100 w=1x1x140000"), 0);
  EXPECT_EQ(harness.runs_of("fft"), 1);
}

}  // namespace
}  // namespace faltung::test
