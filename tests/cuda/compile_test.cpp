// Compiles our GPU kernels without running them, which needs NVRTC but no GPU.
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

#include "cuda/collecting_gpu.hpp"
#include "cuda/runtime/inspector.hpp"
#include "cuda/runtime/jit.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/streaming/streaming.hpp"
#include "runtime/background.hpp"
#include "support/expectations.hpp"
#include "support/gpu_layers.hpp"
#include "support/named_algorithm.hpp"
#include "support/random_block.hpp"
#include "support/tier.hpp"

namespace faltung::cuda {
namespace {

class NoPlan final : public Executable {
  void run(const Tensors& /*tensors*/, void* /*workspace*/, Stream /*stream*/) const override {}
};

class GpuCompiler : public testing::Test {
 protected:
  void SetUp() override {
    try {
      nvrtc_version();
    } catch (const Error& error) {
      GTEST_SKIP() << "no NVRTC: " << error.what();
    }
  }
};

class Architecture : public GpuCompiler, public testing::WithParamInterface<int> {};

TEST_P(Architecture, KernelsCompileAndFitTheirSharedMemory) {
  CollectingGpu gpu{GetParam()};
  const Registry registry = gpu.algorithms();
  std::map<std::string_view, int> plans;
  // The types share most of their code, so the architectures share them out.
  const std::map<int, std::vector<std::string>> types{
      {80, {"f32"}}, {89, {"bf16"}}, {90, {"f64", "f32", "bf16"}}, {100, {"f16"}}, {120, {"bf16"}}};
  for (const std::string& dtype : types.at(GetParam())) {
    for (const char* text : {
             "forward x=2x8x9x9 w=8x1x3x3 groups=8 layout=nhwc bias=1 activation=gelu beta=1",
             "forward x=2x8x9x9 w=8x1x8x8 groups=8 layout=nhwc",
             "backward_data x=2x6x4x6x9 w=6x1x2x3x3 groups=6 stride=2 pad=0:1 layout=nhwc",
             "backward_filter x=2x3x4x5x6 w=4x3x1x2x3 layout=nhwc filter=hwio",
             "forward x=2x2x4x16 w=2x1x1x17 groups=2 pad=8 bias=1 beta=1 allow_tf32=1",
             "backward_filter x=2x4x64 w=4x1x5 groups=4 allow_tf32=1",
             "backward_data x=1x8x6x8 w=8x4x2x2 groups=2 stride=2 allow_tf32=1",
             "backward_filter x=1x8x6x8 w=8x4x1x2 groups=2 allow_tf32=1",
             "backward_data x=1x16x8 w=16x16x2 stride=2 beta=1 allow_tf32=1",
             "backward_filter x=600x16x16 w=16x16x1 allow_tf32=1",
             "backward_bias x=2x8x16 w=8x8x1",
         }) {
      const Problem problem = Problem::parse(text + (" dtype=" + dtype));
      for (const auto& algorithm : registry) {
        const Offer offer = algorithm->offer(problem);
        if (offer.configs.empty()) continue;
        algorithm->plan(problem, offer.configs.front(), {std::make_shared<NoPlan>()});
        ++plans[algorithm->name()];
      }
    }
  }
  const auto is_due = [](const std::string& name) {
    return GetParam() == 90 ||
           !testing::Value(name, testing::ContainsRegex("banded|dense|stacked|pointwise|regions"));
  };
  // These reach several algorithms each, so one type and one algorithm keep the test short.
  for (const auto& [name, text] : std::vector<std::array<std::string, 2>>{
           {"thin", "forward x=1x3x8x8 w=16x3x3x3 dtype=bf16"},
           {"thin", "backward_data x=1x3x8x8 w=16x3x3x3 stride=2 allow_tf32=1"},
           {"thin", "backward_filter x=1x3x8x8 w=16x3x3x3 dtype=f16 layout=nhwc"},
           {"regions", "forward x=1x16x8x8 w=16x16x3x3 pad=1 dtype=bf16 layout=nhwc"},
           {"split_epilogue", "forward x=1x8x8x8 w=8x8x3x3 bias=1 activation=gelu beta=1"},
           {"split_prologue", "forward x=1x8x8x8 w=8x8x3x3 input_activation=silu dtype=f16"},
           {"split_scale", "forward x=1x8x8x8 w=8x8x3x3 scale=1 addend=1 beta=1"},
           {"split_norm", "forward x=1x8x8x8 w=8x8x3x3 norm=layer layout=nhwc"},
           {"split_statistics", "forward x=1x8x8x8 w=8x8x3x3 statistics=2 layout=nhwc"},
           {"split_gradient", "backward_data x=1x8x8x8 w=8x8x3x3 saved=1 sums=channel layout=nhwc"},
           {"grouped", "forward x=1x8x8x8 w=8x8x3x3 input_activation=leaky_relu dtype=bf16"},
           {"simple", "forward x=1x8x8x8 w=8x8x3x3 input_activation=gelu dtype=bf16"},
           {"gemv", "forward x=2x24x1x1 w=5x24x1x1 bias=1 activation=silu dtype=bf16"},
           {"banded", "forward x=1x8x8x8 w=8x1x3x3 groups=8 dtype=bf16 layout=nhwc beta=1"},
           {"banded", "backward_filter x=1x8x8x8 w=8x1x3x3 groups=8 dtype=f16 layout=nhwc"},
           {"stacked", "forward x=1x16x8x8 w=16x16x3x3 dtype=bf16"},
           {"stacked", "backward_filter x=1x16x4x8x8 w=8x16x2x3x3 dtype=f16"},
           {"implicit_mma", "forward x=1x8x8x8 w=8x8x3x3 pad=1 dtype=f16"},
           {"overlap_add", "backward_data x=1x2x64 w=8x2x24 stride=5"},
           {"fold", "forward x=1x1x64 w=8x1x16 stride=8"},
           {"split_bias", "backward_filter x=1x8x8x8 w=8x8x3x3 bias=1"},
           {"relayout", "forward x=1x64x8x8 w=64x64x1x1 dtype=bf16"}}) {
    if (!is_due(name)) continue;
    const Algorithm& algorithm = test::named(registry, name);
    const Problem problem = Problem::parse(text);
    algorithm.plan(problem, algorithm.offer(problem).configs.at(0),
                   {2, std::make_shared<NoPlan>()});
    ++plans[algorithm.name()];
  }
  gpu.load(inspection_kernel());
  const TensorDesc image = TensorDesc::packed(DType::bf16, {2, 16, 9, 9}, Layout::nhwc);
  plan_pass(gpu,
            Normalization{.x = image, .y = image, .groups = 2, .activation = Activation::silu});
  plan_pass(gpu, NormTable{image.shape});
  plan_pass(gpu, NormGradientTerms{image.shape, 2});
  plan_pass(gpu, LayerNormGradient{image, image, image});
  plan_pass(gpu, std::vector{Folding{image, image}});
  // A new algorithm or kernel file has to get a problem in a list above.
  for (const auto& algorithm : registry)
    EXPECT_EQ(plans[algorithm->name()] > 0, is_due(std::string(algorithm->name())))
        << algorithm->name();
  std::size_t kernel_files = 0;
  for (const EmbeddedHeader& header : embedded_headers()) {
    if (!testing::Value(header.text, testing::ContainsRegex(
                                         "\n(inline )?void [a-z_]+\\(const [A-Za-z]+Arguments&")))
      continue;
    const std::string_view path = header.path;
    const std::string file(path.substr(path.find('/') + 1));
    kernel_files += is_due(file) ? 1 : 0;
    EXPECT_EQ(gpu.headers.contains(file), is_due(file)) << path;
  }
  EXPECT_EQ(kernel_files, gpu.headers.size());
  EXPECT_LE(gpu.most_shared_bytes, gpu.limits().shared_bytes_per_block);
  // A source begins with its header. A share is one kernel of each, by the architecture.
  std::map<std::string, std::vector<std::string>> by_header;
  for (const std::string& source : gpu.sources)
    by_header[source.substr(0, source.find('\n'))].push_back(source);
  for (auto& [header, sources] : by_header) {
    if (!test::is_huge_tier()) sources = {sources.at(GetParam() / 3 % sources.size())};
    for (const std::string& source : sources)
      EXPECT_FALSE(compile_kernel(source, GetParam()).empty()) << source;
  }
}

TEST_F(GpuCompiler, KeysDifferByTheHeaderOfTheKernel) {
  const auto compiler_for = [](std::string_view header) {
    return key_of({header, "kernel", "Arguments", 1}, 90).compiler;
  };
  EXPECT_NE(compiler_for("algorithms/dense/sweep.cuh"),
            compiler_for("algorithms/grouped/sweep.cuh"));
  EXPECT_THROW(compiler_for("algorithms/none.cuh"), Error);
}

TEST_F(GpuCompiler, DenseMakesNoCallsUnderALongFilter) {
  CollectingGpu gpu;
  const Registry registry = gpu.algorithms();
  const Problem problem = Problem::parse(
      "x=8x128x12800 w=128x128x7 pad=9 dilation=3 dtype=bf16 layout=nhwc bias=1 "
      "input_activation=leaky_relu activation=leaky_relu");
  const Algorithm& dense = test::named(registry, "dense");
  dense.plan(problem, dense.offer(problem).configs.at(0), {});
  // A function that was not inlined leaves its mangled name.
  for (const std::string& source : gpu.sources)
    EXPECT_EQ(compile_kernel(source, 90).find("$_Z"), std::string::npos) << source;
}

TEST_F(GpuCompiler, BlocksWithEveryPartFused) {
  CollectingGpu gpu;
  const Registry registry = gpu.algorithms();
  const Problem problem = Problem::parse(
      "x=1x16x8x8 x2=1x16x8x8 w=32x32x3x3 dtype=bf16 layout=nhwc input_scale=sample upsample=2 "
      "pad=1 "
      "pad_mode=reflect scale=1 addend=1 norm=layer activation=silu statistics=4");
  for (const char* name : {"dense", "grouped"}) {
    const Algorithm& algorithm = test::named(registry, name);
    algorithm.plan(problem, algorithm.offer(problem).configs.at(0), {});
  }
  for (const std::string& source : gpu.sources)
    EXPECT_FALSE(compile_kernel(source, 90).empty()) << source;
}

TEST_F(GpuCompiler, BlocksOfTraining) {
  CollectingGpu gpu;
  const Registry registry = gpu.algorithms();
  for (int number = 0; const auto& [family, text] : test::training_blocks()) {
    const Problem problem = Problem::parse(text + " dtype=bf16 layout=nhwc");
    const Algorithm& algorithm = test::named(registry, family);
    const Offer offer = algorithm.offer(problem);
    ASSERT_FALSE(offer.configs.empty()) << text << ": " << offer.refusal;
    if (number++ % 5 == 0 || test::is_huge_tier())
      algorithm.plan(problem, offer.configs.front(), {});
  }
  for (const std::string& source : gpu.sources)
    EXPECT_FALSE(compile_kernel(source, 90).empty()) << source;
}

TEST_F(GpuCompiler, PinnedLayersHaveTheirConfigs) {
  CollectingGpu gpu;
  const Registry registry = gpu.algorithms();
  for (const auto& [name, fields, config_name] : test::pinned_layers()) {
    for (const char* kind : {" dtype=bf16 layout=nhwc", " allow_tf32=1 layout=nhwc"}) {
      const Problem problem = Problem::parse(std::string(fields) + kind);
      if (problem.dtype() == DType::f32 && !test::takes_f32(name, fields)) continue;
      const Algorithm& algorithm = test::named(registry, name);
      const std::optional<Config> config = algorithm.find_config(problem, config_name);
      EXPECT_TRUE(config) << fields << kind;
      if (config && test::is_huge_tier()) algorithm.plan(problem, *config, {});
    }
  }
  for (const std::string& source : gpu.sources)
    EXPECT_FALSE(compile_kernel(source, 90).empty()) << source;
}

// Only a GPU can run them, but a config that does not compile shows here too.
TEST_F(GpuCompiler, ShareOfAllOfferedConfigs) {
  using test::Flavour;
  CollectingGpu gpu;
  const Registry registry = gpu.algorithms();
  std::mt19937 random(0);
  for (const auto& [name, flavour] :
       std::map<std::string, Flavour>{{"depthwise", Flavour::depthwise},
                                      {"toeplitz", Flavour::banded},
                                      {"grouped", Flavour::bundled},
                                      {"thin", Flavour::thin},
                                      {"dense", Flavour::wide},
                                      {"pointwise", Flavour::pointwise}}) {
    const Algorithm& algorithm = test::named(registry, name);
    int planned = 0;
    for (std::uint64_t seed = 0; seed < 100 && planned < 2; ++seed) {
      const Problem problem = test::random_problem(flavour, seed);
      const std::vector<Config> configs = algorithm.offer(problem).configs;
      if (configs.size() < 3) continue;
      algorithm.plan(problem, configs.at(1 + random() % (configs.size() - 1)), {});
      ++planned;
    }
    EXPECT_EQ(planned, 2) << name;
  }
  for (const std::string& source : gpu.sources)
    EXPECT_FALSE(compile_kernel(source, 90).empty()) << source;
}

TEST_P(Architecture, ALaterGpuThanNvrtcKnowsGetsACubinOfItsFamilyOrPtx) {
  const std::string source = R"(extern "C" __global__ void kernel() {})";
  EXPECT_THAT(compile_kernel(source, GetParam() / 10 * 10 + 8), testing::StartsWith("\177ELF"));
  EXPECT_THAT(compile_kernel(source, 500 + GetParam()), testing::HasSubstr(".entry kernel"));
}

TEST_P(Architecture, ABrokenKernelGivesTheCompilersLog) {
  EXPECT_THAT([] { compile_kernel("__global__ void broken() { undeclared(); }", GetParam()); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("undeclared")));
}

TEST(GpuCompileInBackground, EndsWhenItIsToldTo) {
  try {
    if (nvrtc_version().starts_with("12.")) GTEST_SKIP() << "older NVRTCs cannot be stopped";
  } catch (const Error& error) {
    GTEST_SKIP() << "no NVRTC: " << error.what();
  }
  const std::stop_source source;
  const BackgroundScope scope(source.get_token());
  EXPECT_FALSE(compile_kernel(source_of(inspection_kernel()), 90).empty());
  source.request_stop();
  EXPECT_THROW(compile_kernel(source_of(inspection_kernel()), 90), Interrupted);
}

std::string name_of(const testing::TestParamInfo<int>& one) {
  return "sm_" + std::to_string(one.param);
}

INSTANTIATE_TEST_SUITE_P(GpuCompile, Architecture, testing::Values(80, 89, 90, 100, 120), name_of);
INSTANTIATE_TEST_SUITE_P(Huge, Architecture, testing::Values(80, 89, 90, 100, 120), name_of);

}  // namespace
}  // namespace faltung::cuda
