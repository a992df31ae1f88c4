#include <fmt/core.h>
#include <gtest/gtest.h>

#include <limits>
#include <map>

#include "conformance/harness.hpp"
#include "cuda/cuda.hpp"
#include "support/expectations.hpp"
#include "support/host_tensor.hpp"
#include "support/named_algorithm.hpp"
#include "support/random_problem.hpp"
#include "support/tier.hpp"

namespace faltung::test {
namespace {

void keep_one_library(Registry& registry, std::string_view library) {
  std::erase_if(registry, [&](const auto& one) {
    return (one->is_vendors() || one->name() == "fft") && one->name() != library;
  });
}

bool is_hopper() {
  const auto details = cuda::find_devices().devices.front().details;
  return std::map(details.begin(), details.end()).at("architecture") == "sm_90";
}

// Each part takes its own seeds, so that parts can run side by side.
class Part : public testing::TestWithParam<int> {
 protected:
  static Coverage coverage() { return is_huge_tier() ? Coverage::all : Coverage::share; }

  /// Each part has its own type and layout.
  static Problem in_this_kind(const std::string& fields) {
    const std::array kinds{"dtype=bf16", "dtype=f16 layout=nhwc", "dtype=f32",
                           "dtype=f32 layout=nhwc"};
    return Problem::parse(fields + " allow_tf32=1 " + kinds.at(GetParam()));
  }

  /// Of the algorithms on NVIDIA's libraries, it runs only the one named `library`.
  void check(Flavour flavour, int count, const std::vector<std::string>& must_run,
             std::string_view library = "") {
    FALTUNG_SKIP_WITHOUT_GPU();
    auto [backend, registry] = cuda::open_device(0, compiled_kernels());
    keep_one_library(registry, library);
    Harness harness(*backend, std::move(registry), coverage());
    for (int number = 0; number < count; ++number) {
      const std::uint64_t seed = GetParam() * count + number;
      harness.check(random_problem(flavour, seed), seed);
    }
    for (const std::string& name : must_run) EXPECT_GT(harness.runs_of(name), 0) << name;
  }
};

TEST_P(Part, OwnKernelsOnEveryKind) {
  check(Flavour::anything, 80, {"simple", "implicit_gemm", "repack", "depthwise", "grouped"});
}

TEST_P(Part, OwnKernelsOnDepthwise) { check(Flavour::depthwise, 20, {"depthwise"}); }

TEST_P(Part, OwnKernelsOnBands) { check(Flavour::banded, 30, {"depthwise", "toeplitz"}); }

TEST_P(Part, OwnKernelsOnBundles) { check(Flavour::bundled, 24, {"depthwise", "grouped"}); }

TEST_P(Part, OwnKernelsOnThinLayers) { check(Flavour::thin, 40, {"thin"}); }

TEST_P(Part, OwnKernelsOnWideGroups) {
  FALTUNG_SKIP_WITHOUT_GPU();
  if (!is_hopper()) GTEST_SKIP() << "dense needs sm_90";
  check(Flavour::wide, 16, {"dense", "grouped"});
}

TEST_P(Part, OwnKernelsOnPointwiseLayers) {
  FALTUNG_SKIP_WITHOUT_GPU();
  if (!is_hopper()) GTEST_SKIP() << "pointwise needs sm_90";
  check(Flavour::pointwise, 30, {"pointwise"});
}

// A pick runs on other sizes too, where its algorithm may not offer it.
TEST_P(Part, OwnKernelsOnSizesThatTheyWereNotMeantFor) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  int runs = 0;
  for (const std::string pass : {"forward", "backward_data", "backward_filter"}) {
    for (const auto& [name, channels, filter] : std::vector<std::array<std::string, 3>>{
             {"dense", "32", "w=32x32x3x3 pad=1"},
             {"pointwise", "32", "w=24x32x1x1"},
             {"grouped", "16", "w=16x8x3x3 groups=2 stride=2 pad=1"},
             {"thin", "3", "w=16x3x3x3 stride=2"},
             {"depthwise", "8", "w=8x1x3x3 groups=8 pad=1"},
             {"toeplitz", "4", "w=4x1x7x7 groups=4 pad=3"}}) {
      const auto sized = [&](int batch, const char* image) {
        return in_this_kind(fmt::format("{} x={}x{}x{} {}", pass, batch, channels, image, filter));
      };
      const Algorithm& algorithm = named(registry, name);
      const Offer offer = algorithm.offer(sized(8, "56x56"));
      for (const Problem& problem : {sized(1, "5x19"), sized(3, "9x72")}) {
        const std::optional<Config> config =
            offer.configs.empty() ? std::nullopt
                                  : algorithm.find_config(problem, offer.configs[0].name);
        if (!config) continue;
        EXPECT_EQ(find_fault(*backend, problem, *algorithm.plan(problem, *config, {}), runs++), "")
            << to_string(problem) << " " << name << ":" << config->name;
      }
    }
  }
  EXPECT_GE(runs, 12);
}

// Random problems are seldom large enough for it.
TEST_P(Part, OwnKernelsWithTma) {
  FALTUNG_SKIP_WITHOUT_GPU();
  if (!is_hopper()) GTEST_SKIP() << "pointwise needs sm_90";
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  std::erase_if(registry, [](const auto& one) { return one->name() != "pointwise"; });
  Harness harness(*backend, std::move(registry), coverage());
  const std::array kinds{"dtype=bf16 layout=nhwc", "dtype=f16 layout=nhwc beta=1",
                         "dtype=f32 layout=nhwc", "dtype=bf16"};
  // Rows that count along one, two and three axes, and tiles that end outside their matrix.
  for (const std::string layer :
       {" x=3x136x7x8 w=152x136x1x1 ", " x=5x200x12x14 w=136x200x1x1 stride=2 ",
        " x=7x136x9x11 w=72x136x1x1 stride=2 ", " x=1x72x16x19 w=264x72x1x1 "}) {
    for (const char* pass : {"forward", "backward_data", "backward_filter"}) {
      harness.check(Problem::parse(pass + layer + "allow_tf32=1 " + kinds.at(GetParam())),
                    GetParam());
    }
  }
  EXPECT_GE(harness.runs_of("pointwise"), 7);
}

TEST_P(Part, TmaOnAxesPastSixteenBits) {
  FALTUNG_SKIP_WITHOUT_GPU();
  if (!is_hopper()) GTEST_SKIP() << "pointwise needs sm_90";
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  std::erase_if(registry, [](const auto& one) { return one->name() != "pointwise"; });
  Harness harness(*backend, std::move(registry), coverage());
  const std::array layers{"x=2x128x140001 w=8x128x1", "x=1x128x140001x3 w=8x128x1x1",
                          "x=70000x128x3x3 w=8x128x1x1", "x=1x128x280000 w=8x128x1"};
  for (const std::string pass : {"forward ", "backward_filter "}) {
    harness.check_by_sample(
        Problem::parse(pass + layers.at(GetParam()) + " stride=2 dtype=bf16 layout=nhwc"), 0);
  }
  EXPECT_EQ(harness.runs_of("pointwise"), 2);
}

// Blocks go round their buffers several times, with tiles of different groups.
TEST_P(Part, OwnKernelsOnManyTilesPerBlock) {
  FALTUNG_SKIP_WITHOUT_GPU();
  if (!is_hopper()) GTEST_SKIP() << "dense and pointwise need sm_90";
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  const std::vector<std::array<std::string, 3>> cases{
      {"forward x=5x120x12x12 w=72x40x3x3 groups=3 pad=1 bias=1 beta=1", "dense",
       "tile=1x1x1x4,channels=16,teams=1"},
      {"backward_data x=8x272x8x8 w=32x136x3x3 groups=2 pad=1 stride=2", "dense",
       "tile=1x1x2x2,channels=16,teams=2"},
      {"backward_data x=3x24x13x18 w=32x24x4x6 stride=2x3 pad=1x4 bias=1 beta=1 "
       "activation=leaky_relu",
       "dense", "tile=1x1x2x4,channels=16,teams=1,by_phase"},
      {"backward_data x=2x16x4x6x9 w=32x16x4x2x3 stride=2x2x1 pad=0:2 flip=1", "dense",
       "tile=1x1x2x4,channels=32,teams=1,by_phase"},
      {"forward x=9x40x300 w=72x40x5 pad=6 dilation=3 input_activation=leaky_relu input_slope=0.5",
       "dense", "tile=1x1x1x16,channels=16,teams=2"},
      {"backward_filter x=9x128x12x12 w=128x16x3x3 groups=8 pad=1", "dense",
       "tile=1x1x2x4,channels=16,teams=3,columns=16"},
      {"backward_filter x=3x24x9x24 w=40x24x3x3 pad=1", "dense",
       "tile=1x1x5x16,channels=24,teams=2,columns=40"},
      {"backward_data x=2x24x23x30 w=16x24x6x5 stride=4 pad=3x1", "dense",
       "tile=1x1x8x16,channels=16,teams=1"},
      {"forward x=70x16x4x6 w=16x16x3x5 pad=6x8 dilation=6x4", "dense",
       "tile=1x1x1x6,channels=16,teams=1"},
      {"backward_data x=70x16x2x4 w=16x16x5x3 pad=2x5 dilation=1x5 stride=2", "dense",
       "tile=1x1x2x2,channels=16,teams=1"},
      {"forward x=5x72x22x24 w=136x72x1x1 bias=1 activation=relu", "pointwise",
       "columns=8,buffers=4"},
      {"forward x=9x40x44x48 w=24x40x1x1", "pointwise", "columns=16,buffers=4"},
      {"forward x=9x456x44x48 w=136x456x1x1", "pointwise", "columns=72,buffers=6"},
      {"forward x=3x4x96x112 w=200x4x4x4 stride=4", "pointwise", "columns=8,buffers=4"},
      {"backward_data x=5x136x44x48 w=72x136x1x1 stride=2", "pointwise", "columns=8,buffers=4"},
      {"forward x=5x72x22x24 w=136x72x1x1 bias=1 beta=-2 activation=relu", "pointwise",
       "columns=72,buffers=4"},
      {"backward_data x=5x136x44x48 w=72x136x1x1 stride=2 beta=0.5 activation=silu", "pointwise",
       "columns=8,buffers=4"},
      {"forward x=9x136x44x48 w=16x136x1x1", "pointwise", "columns=8,buffers=2"},
      {"backward_filter x=5x24x44x48 w=40x24x1x1 beta=1", "pointwise", "columns=16,buffers=2"}};
  for (const auto& [fields, name, config_name] : cases) {
    const Algorithm& algorithm = named(registry, name);
    const Problem problem = in_this_kind(fields);
    const std::optional<Config> config = algorithm.find_config(problem, config_name);
    // The tensor cores cannot turn floats.
    if (!config && name == "pointwise" && problem.pass() == Pass::backward_filter &&
        GetParam() == 3)
      continue;
    if (!config) FAIL() << fields << " has no config " << config_name;
    const ExecutablePtr plan = algorithm.plan(problem, *config, {});
    EXPECT_EQ(find_fault(*backend, problem, *plan, 0), "") << fields;
  }
}

TEST_P(Part, OwnKernelsOnEveryTileOfTheCudaCores) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  const Algorithm& gemm = named(registry, "implicit_gemm");
  const std::array kinds{"dtype=f32", "dtype=f32 layout=nhwc", "dtype=f64 filter=hwio",
                         "dtype=bf16 layout=nhwc"};
  const std::array layers{"forward x=3x70x11x9 w=140x35x3x3 groups=2 pad=1 bias=1 beta=1",
                          "backward_data x=2x136x13x12 w=40x136x4x3 stride=2x3 pad=2 flip=1",
                          "backward_filter x=3x17x5x8x9 w=70x17x2x3x3 dilation=1x2x1 pad=1"};
  for (std::size_t turn = GetParam();
       const std::string tile : {"128x128", "256x64", "128x64", "64x64", "128x32"}) {
    const Problem problem =
        Problem::parse(layers.at(++turn % 3) + std::string(" ") + kinds.at(GetParam()));
    for (const char* suffix : {"", ",unsplit"}) {
      // The largest tiles of f64 need the shared memory of a large GPU.
      const std::optional<Config> config = gemm.find_config(problem, "tile=" + tile + suffix);
      EXPECT_TRUE(config || problem.dtype() == DType::f64) << tile;
      if (!config) continue;
      EXPECT_EQ(find_fault(*backend, problem, *gemm.plan(problem, *config, {}), turn), "")
          << tile << suffix;
    }
  }
}

TEST_P(Part, FftOnLongFilters) {
  check(Flavour::transformable, 12, {"fft"}, "fft");
  check(Flavour::banded, 10, {"fft"}, "fft");
}

TEST_P(Part, FftOnEachPass) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  const Algorithm& fft = named(registry, "fft");
  const std::array types{"bf16", "f32", "f16", "f64"};
  for (const std::string fields : {
           "forward x=2x6x150 w=10x3x17 groups=2 stride=2 pad=8 layout=nhwc bias=1 beta=1",
           "forward x=3x2x900 w=2x1x17 groups=2 pad=causal",
           "backward_data x=2x6x90 w=10x3x16 groups=2 stride=3 pad=causal",
           "backward_filter x=3x4x9x70 w=4x1x1x20 groups=4 pad=0x9",
       }) {
    const Problem problem = Problem::parse(fields + " dtype=" + types.at(GetParam()));
    const Config config = fft.find_config(problem, "lengths=1x1x64").value_or(Config{});
    EXPECT_EQ(find_fault(*backend, problem, *fft.plan(problem, config, {}), 0), "") << fields;
  }
}

TEST_P(Part, FftOnLongSums) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  std::erase_if(registry, [](const auto& one) { return one->name() != "fft"; });
  Harness harness(*backend, std::move(registry), coverage());
  for (const std::string pass : {"backward_filter", "forward"})
    harness.check(in_this_kind(pass + " x=2x2x2400 w=2x1x700 groups=2 pad=causal"), GetParam());
  EXPECT_GE(harness.runs_of("fft"), 2);
}

// Paths that small random problems do not reach.
TEST_P(Part, OwnKernelsOnLongSums) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  keep_one_library(registry, "");
  Harness harness(*backend, std::move(registry), coverage());
  for (const std::string fields : {
           "backward_bias x=9x12x60x64 w=12x12x1x1",
           "backward_bias x=5x7x3x33x31 w=7x7x1x1x1 alpha=2 beta=1",
           "backward_filter x=40x16x32x32 w=16x1x3x3 groups=16 pad=1 deterministic=1",
           "backward_filter x=300x16x8x16 w=16x4x1x3 groups=4 pad=0x1 deterministic=1",
           "backward_filter x=1x256x4x8 w=256x128x3x3 groups=2 pad=1 flip=1",
           "forward x=2x72x6x10 w=64x72x1x2 bias=1",
           "backward_filter x=2x2x2400 w=2x1x700 groups=2 pad=causal",
           "forward x=2x2x2400 w=2x1x700 groups=2 pad=causal",
       }) {
    harness.check(in_this_kind(fields), GetParam());
  }
  for (const char* name : {"channel_sums", "depthwise", "toeplitz", "grouped"})
    EXPECT_GT(harness.runs_of(name), 0) << name;
  // One part's seed adds the forward passes again, with an activation.
  EXPECT_EQ(harness.runs_of("relayout"), (std::array{2, 2, 3, 2}.at(GetParam())));
}

TEST_P(Part, OwnKernelsOnOnePixel) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  std::erase_if(registry, [](const auto& one) { return one->name() != "gemv"; });
  Harness harness(*backend, std::move(registry), coverage());
  const std::array types{"bf16", "f32", "f16", "f64"};
  const std::array layers{"x=1x1152x1x1 w=48x1152x1x1 bias=1 activation=silu",
                          "x=67x6x1 w=145x6x1 bias=1 activation=sigmoid",
                          "x=3x8192x1x1x1 w=5x8192x1x1x1 alpha=2 beta=-1 stride=2 flip=1",
                          "x=5x40x1 w=7x40x1 x_strides=44x1x1 y_strides=1x-5x1",
                          "x=5x333x1x1 w=9x333x1x1 filter=hwio x_strides=0x2x1x1"};
  for (const char* fields : layers)
    harness.check(Problem::parse(fmt::format("{} dtype={}", fields, types.at(GetParam()))), 0);
  EXPECT_EQ(harness.runs_of("gemv"), std::ssize(layers));
}

TEST_P(Part, OwnKernelsOnDepthwiseFiltersInPlace) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  const Algorithm& depthwise = named(registry, "depthwise");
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

TEST(GpuTf32, OwnKernelsKeepTheLowestFloatFinite) {
  FALTUNG_SKIP_WITHOUT_GPU();
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  const Problem problem = Problem::parse("x=1x16x8x8 w=16x16x1x1 allow_tf32=1");
  const auto filled = [&](const TensorDesc& desc, double value) {
    return GuardedTensor(*backend, desc, Values(desc.element_count(), value),
                         GuardedTensor::Edge::end);
  };
  const GuardedTensor x = filled(problem.x(), std::numeric_limits<float>::lowest());
  const GuardedTensor w = filled(problem.w(), 0x1p-8);
  for (const char* name : {"grouped", "thin", "dense", "pointwise"}) {
    const Algorithm& algorithm = named(registry, name);
    const Offer offer = algorithm.offer(problem);
    if (offer.configs.empty() && !is_hopper()) continue;
    const ExecutablePtr plan = algorithm.plan(problem, offer.configs.at(0), {});
    const GuardedTensor y = filled(problem.y(), 0);
    const Memory workspace(*backend, plan->workspace_bytes());
    plan->run({.x = x.data(), .w = w.data(), .out = y.data()}, workspace.data(), {});
    EXPECT_THAT(y.values(), testing::Each(testing::DoubleNear(-0x1p124, 2e-3 * 0x1p124))) << name;
  }
}

TEST_P(Part, CudnnOnEveryKind) { check(Flavour::anything, 30, {"repack"}, "cudnn"); }

TEST_P(Part, CudnnOnTidyProblems) {
  check(Flavour::tidy, 30, {"cudnn", "pad", "split_epilogue"}, "cudnn");
}

TEST_P(Part, CublasLtOnPointwiseLayers) {
  FALTUNG_SKIP_WITHOUT_GPU();
  check(Flavour::pointwise, 30, {}, "cublaslt");
  // It takes few of the random problems.
  auto [backend, registry] = cuda::open_device(0, compiled_kernels());
  std::erase_if(registry, [](const auto& one) { return one->name() != "cublaslt"; });
  Harness harness(*backend, std::move(registry), coverage());
  for (const std::string pass : {"forward", "backward_data", "backward_filter"})
    harness.check(in_this_kind(pass + " x=1x48x6x8 w=40x48x1x1"), GetParam());
  EXPECT_GT(harness.runs_of("cublaslt"), 0);
}

INSTANTIATE_TEST_SUITE_P(GpuConformance, Part, testing::Range(0, 4));
INSTANTIATE_TEST_SUITE_P(Huge, Part, testing::Range(0, 4));

}  // namespace
}  // namespace faltung::test
