// Layers for the GPU kernels that random problems seldom reach.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "conformance/harness.hpp"
#include "cuda/cuda.hpp"
#include "support/expectations.hpp"
#include "support/gpu_layers.hpp"
#include "support/host_tensor.hpp"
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
      if (!config) FAIL() << "it is not offered. " << algorithm.offer(problem).refusal;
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

TEST_P(Family, OwnKernelsOnPatchesWithABorder) { check("pointwise", tensor_core_kinds); }

TEST_P(Family, OwnKernelsOnRegionsWithoutPadding) {
  check("regions", {"dtype=bf16 layout=nhwc", "dtype=f16 layout=nhwc alpha=2",
                    "dtype=bf16 layout=nhwc filter=hwio", "allow_tf32=1 layout=nhwc"});
}

TEST_P(Family, OwnKernelsOnLongDotProducts) {
  check("dots", {"dtype=bf16", "dtype=f16 layout=nhwc", "dtype=f32 alpha=2",
                 "dtype=f32 layout=nhwc filter=hwio"});
}

TEST_P(Family, OwnKernelsOnEveryTileThatGathers) { check("implicit_mma", tensor_core_kinds); }

TEST_P(Family, OwnKernelsOnOverlappingPatches) {
  check("overlap_add",
        {"dtype=bf16", "dtype=f16 layout=nhwc flip=1", "dtype=f32", "allow_tf32=1 layout=nhwc"});
}

INSTANTIATE_TEST_SUITE_P(GpuConformance, Family, testing::Range(0, 4));

void check_relayout(std::string_view inner, std::string_view layer) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  std::erase_if(registry,
                [&](const auto& one) { return one->name() != "relayout" && one->name() != inner; });
  Harness harness(*backend, std::move(registry));
  for (const char* pass : {"forward bias=1 activation=relu", "backward_data", "backward_filter"})
    harness.check(Problem::parse(fmt::format("{} {} beta=1 dtype=bf16", pass, layer)), 0);
  EXPECT_GE(harness.runs_of("relayout"), 3);
}

TEST(GpuRewrites, LargeDepthwiseFiltersGoThroughNchw) {
  check_relayout("toeplitz", "x=2x12x11x19 w=12x1x9x9 groups=12 pad=4 layout=nhwc");
}

TEST(GpuRewrites, NarrowGroupsUnderLargeFiltersGoThroughNhwc) {
  check_relayout("grouped", "x=2x16x101 w=16x8x65 groups=2 pad=32");
}

TEST(GpuFft, AFilterOfOverAHundredThousandTaps) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  std::erase_if(registry, [](const auto& one) { return one->name() != "fft"; });
  Harness harness(*backend, std::move(registry));
  harness.check_by_sample(Problem::parse("x=1x1x140100 w=1x1x140000"), 0);
  EXPECT_EQ(harness.runs_of("fft"), 1);
}

TEST(GpuGraphs, EachKernelWaitsForTheOneBeforeIt) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  const Problem doubling = Problem::parse("x=2x64x40x40 w=64x64x1x1 dtype=bf16 layout=nhwc");
  std::vector<ExecutablePtr> plans;
  std::size_t bytes = 0;
  for (const char* name : {"simple", "pointwise", "dense", "implicit_mma", "grouped"}) {
    const Algorithm& algorithm = named(registry, name);
    const Offer offer = algorithm.offer(doubling);
    if (offer.configs.empty()) continue;
    plans.push_back(algorithm.plan(doubling, offer.configs.front(), {}));
    bytes = std::max(bytes, plans.back()->workspace_bytes());
  }
  const auto filled = [&](const TensorDesc& desc, double value) {
    return GuardedTensor(*backend, desc, Values(desc.element_count(), value),
                         GuardedTensor::Edge::end);
  };
  const GuardedTensor w = filled(doubling.w(), 0x1p-5);
  const GuardedTensor x = filled(doubling.x(), 1);
  const GuardedTensor y = filled(doubling.y(), 0);
  const Memory workspace(*backend, bytes);
  backend->synchronize_all();
  backend->record([&](Stream stream) {
    for (const ExecutablePtr& first : plans) {
      for (const ExecutablePtr& second : plans) {
        first->run({.x = x.data(), .w = w.data(), .out = y.data()}, workspace.data(), stream);
        second->run({.x = y.data(), .w = w.data(), .out = x.data()}, workspace.data(), stream);
      }
    }
  })();
  EXPECT_GE(plans.size(), 2);
  EXPECT_THAT(x.values(), testing::Each(std::pow(4.0, plans.size() * plans.size())));
}

// gemv lets the next kernel start long before it has written its results.
TEST(GpuCudnn, WaitsForTheKernelThatWritesItsBias) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  const Problem sum = Problem::parse("x=1x8192x1x1 w=64x8192x1x1 dtype=bf16");
  const Problem layer = Problem::parse("x=1x64x8x8 w=64x64x3x3 bias=1 dtype=bf16 layout=nhwc");
  const auto filled = [&](const TensorDesc& desc, double value) {
    return GuardedTensor(*backend, desc, Values(desc.element_count(), value),
                         GuardedTensor::Edge::end);
  };
  const GuardedTensor inputs = filled(sum.x(), 1);
  const GuardedTensor weights = filled(sum.w(), 0x1p-12);
  const GuardedTensor x = filled(layer.x(), 0);
  const GuardedTensor w = filled(layer.w(), 0);
  const Algorithm& gemv = named(registry, "gemv");
  const ExecutablePtr writer = gemv.plan(sum, gemv.offer(sum).configs.at(0), {});
  const Algorithm& cudnn = named(registry, "cudnn");
  std::set<std::string> engines;
  for (const Config& config : cudnn.offer(layer).configs) {
    const std::string engine = config.name.substr(0, config.name.find('_'));
    if (engines.contains(engine)) continue;
    ExecutablePtr plan;
    try {
      plan = cudnn.plan(layer, config, {});
    } catch (const Error&) {
      continue;
    }
    engines.insert(engine);
    const GuardedTensor bias = filled(sum.y(), 0);
    const GuardedTensor y = filled(layer.y(), 0);
    const Memory workspace(*backend, plan->workspace_bytes());
    const Tensors tensors{.x = x.data(), .w = w.data(), .bias = bias.data(), .out = y.data()};
    plan->run(tensors, workspace.data(), {});
    const Work both = [&](Stream stream) {
      writer->run({.x = inputs.data(), .w = weights.data(), .out = bias.data()}, nullptr, stream);
      plan->run(tensors, workspace.data(), stream);
    };
    backend->synchronize_all();
    backend->record_as_calls(both, backend->own_stream())();
    EXPECT_THAT(y.values(), testing::Each(2)) << config.name;
  }
  EXPECT_FALSE(engines.empty());
}

}  // namespace
}  // namespace faltung::test
