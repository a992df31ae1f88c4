#include "cpu/cpu.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <omp.h>

#include <random>

#include "algorithm/rewrites/rewrites.hpp"
#include "conformance/cpu_fixture.hpp"
#include "cpu/algorithms/algorithms.hpp"
#include "cpu/algorithms/lowering.hpp"
#include "faltung/layers.hpp"
#include "support/host_copy.hpp"
#include "support/random_problem.hpp"

namespace faltung::test {
namespace {

void check_problems(Harness& harness, Flavour flavour, std::uint64_t first_seed, int count) {
  for (std::uint64_t seed = first_seed; seed < first_seed + count; ++seed) {
    harness.check(random_problem(flavour, seed), seed);
  }
}

// Windows that span an axis, or move along it by a large part of their length.
Problem foldable_problem(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto one_of = [&]<class Value>(std::initializer_list<Value> values) {
    return *(values.begin() + random() % values.size());
  };
  const std::int64_t groups = one_of({1, 1, 2});
  const std::int64_t fan_in = one_of({1, 1, 3});
  Dims x{one_of({1, 3}), groups * fan_in};
  Dims w{groups * one_of({1, 5}), fan_in};
  Options options{.stride = Dims(), .padding = Dims(), .groups = groups};
  for (int axes = one_of({1, 2, 2, 3}); axes > 0; --axes) {
    const std::int64_t step = one_of({1, 2, 4, 8, 9});
    const bool spans = one_of({true, false});
    w.push_back(step * one_of({1, 1, 2}));
    x.push_back(w[w.size() - 1] + (spans ? 0 : step * one_of({1, 2})));
    options.stride.push_back(spans ? one_of({1, 3}) : step * one_of({1, 1, 2}));
    options.padding.before.push_back(spans ? 0 : step * one_of({0, 0, 1, -1}));
    options.padding.after.push_back(spans ? 0 : step * one_of({0, 0, 1}));
  }
  const Pass pass = one_of({Pass::forward, Pass::backward_data, Pass::backward_filter});
  const DType dtype = one_of({DType::f32, DType::f64, DType::bf16});
  const auto layout = [&] { return one_of({Layout::nchw, Layout::nhwc}); };
  Operands operands{TensorDesc::packed(dtype, x, layout()), TensorDesc::packed(dtype, w, layout())};
  if (pass != Pass::backward_filter && one_of({true, false}))
    operands.bias = TensorDesc::packed(dtype, pass == Pass::forward ? w[0] : x[1]);
  options.beta = one_of({0.0, 2.0});
  return {pass, operands, options};
}

// Signals of one to three axes, with any padding and from one value to several panels.
Problem one_channel_problem(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto up_to = [&](std::int64_t most) { return 1 + std::int64_t(random() % most); };
  const std::int64_t groups = up_to(2);
  const auto axes = static_cast<int>(up_to(3));
  const std::int64_t side = std::array{4000, 70, 16}.at(axes - 1);
  Dims x{up_to(2), groups};
  Dims w{groups, 1};
  Options options{.padding = Dims(), .groups = groups, .flip = up_to(2) == 1};
  for (int axis = 0; axis < axes; ++axis) {
    const std::int64_t taps = up_to(std::min<std::int64_t>(side / 3, 100));
    const std::int64_t before = up_to(taps + 1) - 2;
    const std::int64_t after = up_to(taps + 1) - 2;
    w.push_back(taps);
    options.padding.before.push_back(before);
    options.padding.after.push_back(after);
    x.push_back(std::max<std::int64_t>({up_to(side), taps - before - after, 3}));
  }
  const Layout layout = up_to(2) == 1 ? Layout::nchw : Layout::nhwc;
  const DType dtype = up_to(2) == 1 ? DType::f32 : DType::f64;
  Operands operands{TensorDesc::packed(dtype, x, layout), TensorDesc::packed(dtype, w)};
  if (seed % 3 == 0) operands.bias = TensorDesc::packed(dtype, groups);
  options.alpha = seed % 5 == 0 ? -2 : 1;
  return {up_to(3) == 1 ? Pass::backward_data : Pass::forward, operands, options};
}

// Few of the random problems reach some of the algorithms, so it adds such problems.
void expect_all_ran(Harness& harness) {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    harness.check(Problem::parse("backward_data x=2x1x3x8 w=2x1x2x8"), seed);
    harness.check(Problem::parse("x=1x4x5 w=3x4x2 layout=nhwc"), seed);
    harness.check(Problem::parse("backward_data x=1x1x20 w=2x1x10 stride=8"), seed);
    harness.check(Problem::parse("x=1x1x270 w=1x1x260"), seed);
    harness.check(Problem::parse("backward_filter x=2x2x9 w=2x2x3 bias=1 input_activation=relu"),
                  seed);
  }
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const TensorDesc dy = random_problem(Flavour::large, seed).y();
    harness.check(Problem::backward_bias(dy, TensorDesc::packed(dy.dtype, dy.shape[1])), seed);
  }
  harness.check(Problem::parse("backward_bias y=3x5x301x303"), 0);
  for (const std::string& name : harness.algorithms()) {
    // WholeBlocks has the problems for these.
    if (name == "split_scale" || name == "split_norm" || name == "split_statistics" ||
        name == "split_gradient")
      continue;
    EXPECT_GT(harness.runs_of(name), 10) << name;
  }
}

TEST_P(SimdTarget, SmallProblemsOfEveryKind) {
  check_problems(harness, Flavour::anything, 0, share_of(800));
  check_problems(harness, Flavour::depthwise, 0, share_of(120));
  check_problems(harness, Flavour::narrow, 0, share_of(180));
  check_problems(harness, Flavour::transformable, 0, share_of(300));
  expect_all_ran(harness);
}

TEST_P(SimdTarget, ProblemsThatCrossCacheBlocks) {
  check_problems(harness, Flavour::large, 0, share_of(72));
  for (const char* name : {"implicit_gemm", "direct"}) EXPECT_GT(harness.runs_of(name), 10) << name;
}

TEST_P(SimdTarget, Sigmoids) {
  for (const std::string type : {"bf16", "f16", "f32", "f64"}) {
    for (const char* name : {"sigmoid", "hardsigmoid"})
      harness.check(Problem::parse("x=7x6x1 w=45x6x1 bias=1 dtype=" + type + " activation=" + name),
                    0);
  }
  EXPECT_GE(harness.runs_of("simple"), 8);
}

TEST_P(SimdTarget, EachConfigForAKindOfLayer) {
  for (const auto& [algorithm, config, text] : std::vector<std::array<std::string, 3>>{
           {"indirect", "by_tap", "x=2x270x3x4 w=32x270x3x5 pad=2 layout=nhwc"},
           {"indirect", "by_tap", "backward_data x=3x19x9x9 w=16x19x5x5 stride=2 layout=nhwc"},
           {"indirect", "by_tap", "x=1x16x4 w=48x16x3 pad=9 dilation=2 layout=nhwc"},
           {"overlap_add", "", "backward_data x=2x3x9x4 w=8x3x8x2 layout=nhwc"},
           {"overlap_add", "", "backward_data x=2x1x150 w=9x1x80 stride=2 pad=3"},
           {"overlap_add", "", "backward_data x=2x4x7x21 w=16x2x7x3 groups=2 layout=nhwc"},
           {"overlap_add", "", "backward_data x=2x5x9x22 w=8x5x9x1 stride=2 layout=nhwc"},
           {"overlap_add", "", "backward_data x=2x3x720 w=8x3x17 stride=3 pad=5:-2 layout=nhwc"},
           {"indirect", "streaming", "x=1x112x4x7 w=112x1x2x2 groups=112 pad=1 layout=nhwc"},
           {"direct", "lanes=pixels", "x=2x3x7x75 w=8x3x3x7 stride=2 pad=3"},
           {"direct", "lanes=pixels", "x=1x2x170 w=7x2x4 stride=4 dilation=6 pad=30:-2"},
           {"direct", "lanes=pixels", "x=2x2x5x71 w=2x2x3x5 stride=1x3 pad=2 layout=nhwc"},
           {"overlap_add", "planes", "backward_data x=2x3x9x8 w=20x3x3x3 stride=2 pad=1"},
           {"overlap_add", "planes",
            "backward_data x=1x4x5x4x6 w=32x2x2x2x3 groups=2 dilation=2 layout=nhwc"},
           {"overlap_add", "planes", "backward_data x=1x1x2100 w=4x1x5 pad=7:-3"}}) {
    Registry registry = only(algorithm);
    const auto offered = registry[0]->offer(Problem::parse(text)).configs;
    EXPECT_EQ(std::ranges::count(offered, config, &Config::name), 1) << text;
    registry.push_back(cpu::make_implicit_gemm());
    Harness all(*backend, std::move(registry), Coverage::all);
    for (const char* epilogue :
         {"", " bias=1 beta=1 activation=relu6", " alpha=-2 beta=3 activation=silu flip=1"})
      all.check(Problem::parse(text + epilogue), 0);
    EXPECT_GE(all.runs_of(algorithm), 3) << text;
  }
}

// Rows end inside a vector or with one, and the last pixels of x may meet no tap.
TEST_P(SimdTarget, AFilterGradientWithLanesAlongThePixels) {
  for (const std::string layer :
       {"x=2x4x301 w=4x1x7 groups=4 pad=3", "x=2x2x3x66 w=3x2x2x3", "x=3x1x6x75 w=2x1x3x4 stride=2",
        "x=1x4x3x4x90 w=4x2x2x2x3 groups=2 stride=1x2x3 dilation=1x1x2 pad=1x0x5 flip=1",
        "x=1x1x40 w=1x1x3 pad=0:-7"}) {
    const std::string text = "backward_filter " + layer;
    const auto offered = only("direct")[0]->offer(Problem::parse(text)).configs;
    EXPECT_EQ(std::ranges::count(offered, "lanes=pixels", &Config::name), 1) << text;
    for (const double cache : {4096.0, cpu::task_cache_bytes()}) {
      Registry registry;
      registry.push_back(cpu::make_direct(cache));
      Harness all(*backend, std::move(registry), Coverage::all);
      for (const char* rest : {"", " layout=nhwc alpha=-2 beta=3", " dtype=bf16", " dtype=f64"})
        all.check(Problem::parse(text + rest), 0);
      EXPECT_GE(all.runs_of("direct"), 4) << text;
    }
  }
}

TEST_P(SimdTarget, OneTransformOfAWholeSignal) {
  Registry registry;
  registry.push_back(cpu::make_whole_fft(cpu::task_cache_bytes(), 1));
  Harness whole(*backend, std::move(registry), Coverage::all);
  const int count = share_of(400);
  for (int seed = 0; seed < count; ++seed) whole.check(one_channel_problem(seed), seed);
  EXPECT_GT(whole.runs_of("whole_fft"), count * 2 / 3);
}

// With so little room, small problems are cut on every axis, as large ones are in a real cache.
TEST_P(SimdTarget, ProblemsThatOverflowATinyCache) {
  Harness cramped(*backend, cpu::make_registry(2048));
  for (const Flavour flavour :
       {Flavour::anything, Flavour::tidy, Flavour::narrow, Flavour::transformable}) {
    check_problems(cramped, flavour, 2000, std::max(22, share_of(180)));
  }
  expect_all_ran(cramped);
}

INSTANTIATE_TEST_SUITE_P(CpuConformance, SimdTarget, OnSimdTarget::all(), OnSimdTarget::name_of);
INSTANTIATE_TEST_SUITE_P(Huge, SimdTarget, OnSimdTarget::all(), OnSimdTarget::name_of);

// Few enough for an unoptimised build with sanitizers.
TEST(CpuConformance, AFewProblemsOfEachKind) {
  const auto backend = cpu::make_backend();
  Harness harness(*backend, cpu::make_registry(2048));
  for (const Flavour flavour :
       {Flavour::anything, Flavour::depthwise, Flavour::narrow, Flavour::transformable}) {
    check_problems(harness, flavour, 3000, 3);
  }
  EXPECT_GE(harness.runs_of("simple"), 12);
}

TEST(CpuConformance, AnyNumberOfThreads) {
  const int usual = omp_get_max_threads();
  const auto backend = cpu::make_backend();
  Harness harness(*backend, cpu::make_registry());
  for (const int threads : {1, 3, 7}) {
    omp_set_num_threads(threads);
    check_problems(harness, Flavour::large, std::uint64_t{100} * threads, 10);
    check_problems(harness, Flavour::transformable, std::uint64_t{100} * threads, 10);
    check_problems(harness, Flavour::depthwise, std::uint64_t{100} * threads, 10);
  }
  omp_set_num_threads(usual);
  expect_all_ran(harness);
}

TEST(CpuConformance, FoldingTapsIntoChannels) {
  const auto backend = cpu::make_backend();
  Registry registry = cpu::make_registry();
  std::erase_if(registry, [](const auto& one) {
    return one->name() != "fold" && one->name() != "implicit_gemm";
  });
  Harness harness(*backend, std::move(registry));
  for (std::uint64_t seed = 0; seed < 400; ++seed) harness.check(foldable_problem(seed), seed);
  EXPECT_GT(harness.runs_of("fold"), 80);
}

TEST(CpuConformance, AFilterThatSpansAnAxisScattersOneProduct) {
  const auto backend = cpu::make_backend();
  Harness harness(*backend, only("implicit_gemm"));
  for (const char* layer :
       {"x=3x5x9x4 w=7x5x9x1 dilation=1x3", "x=2x4x6x7 w=6x2x3x7 stride=3x2 groups=2 flip=1",
        "x=2x3x8 w=5x3x8 pad=0:2 stride=3 beta=2"}) {
    for (const char* layout : {"nchw", "nhwc"}) {
      const Problem problem =
          Problem::parse(fmt::format("backward_data {} layout={}", layer, layout));
      EXPECT_TRUE(cpu::scatters_patches(problem)) << layer;
      harness.check(problem, 0);
    }
  }
}

TEST(CpuConformance, AFilterGradientThatSkipsPadding) {
  const auto backend = cpu::make_backend();
  Harness harness(*backend, only("direct"), Coverage::all);
  for (const char* layer :
       {"x=3x17x4x5 w=19x17x3x3 pad=1", "x=2x32x7x6 w=8x16x5x3 pad=9:2x3 stride=2x3 groups=2",
        "x=1x16x3x4x9 w=16x16x2x3x3 pad=1x4x6 dilation=1x4x6 stride=1x1x2 flip=1"}) {
    for (const char* rest : {"", "layout=nhwc beta=2", "dtype=bf16"})
      harness.check(Problem::parse(fmt::format("backward_filter {} {}", layer, rest)), 1);
  }
  EXPECT_GE(harness.runs_of("direct"), 9);
  // These have several tiles along an axis with a stride.
  Registry cramped;
  cramped.push_back(cpu::make_direct(32768));
  Harness tiled(*backend, std::move(cramped));
  for (const char* layer : {"x=1x16x2x700 w=16x16x3x2 pad=1x600 stride=1x3",
                            "x=1x16x200x3 w=16x16x2x3 pad=150x2 stride=2x1"})
    tiled.check(Problem::parse(fmt::format("backward_filter {} layout=nhwc", layer)), 1);
  EXPECT_GE(tiled.runs_of("direct"), 2);
}

TEST(CpuConformance, PartitionsAndOverlappingPatches) {
  const auto backend = cpu::make_backend();
  Registry registry;
  registry.push_back(cpu::make_partition(1, 12));
  registry.push_back(cpu::make_overlap_add(2));
  registry.push_back(cpu::make_implicit_gemm());
  registry.push_back(cpu::make_simple());
  Harness harness(*backend, std::move(registry));
  for (std::uint64_t seed = 0; seed < 3000; ++seed) {
    const Problem problem = random_problem(Flavour::anything, seed);
    if (!cpu::make_partition(1, 12)->offer(problem).configs.empty() ||
        !cpu::make_overlap_add(2)->offer(problem).configs.empty())
      harness.check(problem, seed);
  }
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    constexpr std::array layers{"x=2x2x90 w=4x1x29 groups=2 stride=2 dilation=2 pad=3:-1",
                                "x=2x3x95 w=3x1x25 groups=3 stride=2 pad=full",
                                "x=2x1x19x4 w=1x1x3x2 pad=1 beta=2 dtype=f64",
                                "x=1x1x12x5 w=3x1x9x2 pad=2 layout=nhwc dtype=f64",
                                "x=2x1x9x3x2 w=2x1x8x1x1 beta=2 activation=relu"};
    harness.check(
        Problem::parse(fmt::format("{} flip={} bias={}", layers[seed % 5], seed % 2, seed / 2 % 2)),
        seed);
  }
  harness.check(Problem::parse("x=1x1x20000 w=1x1x5 bias=1"), 0);
  harness.check(Problem::parse("backward_data x=2x2x5003 w=3x2x47 stride=20 pad=9 bias=1"), 0);
  for (const char* padding : {"same", "full", "causal", "70"}) {
    harness.check(Problem::parse(fmt::format(
                      "backward_data x=1x3x2x40 w=8x3x2x16 stride=2 layout=nhwc pad={}", padding)),
                  0);
  }
  for (const char* name : {"partition", "overlap_add"})
    EXPECT_GT(harness.runs_of(name), 25) << name;
}

TEST(CpuConformance, Rewrites) {
  const auto backend = cpu::make_backend();
  Registry registry = cpu::make_registry();
  add_rewrites(registry, plan_host_copy, 1e10, "");
  Harness harness(*backend, std::move(registry));
  check_problems(harness, Flavour::anything, 1000, 160);
  check_problems(harness, Flavour::tidy, 1000, 100);
  check_problems(harness, Flavour::transformable, 1000, 20);
  // Few random problems are wide enough for `relayout`.
  for (const std::string layer :
       {"x=2x64x5x3 w=64x64x3x1 pad=1", "x=1x128x7 w=128x64x2 groups=2"}) {
    for (const char* type : {" dtype=bf16", " allow_tf32=1 beta=1"}) {
      for (const Layer& one : parse_layers(layer + type)) harness.check(one.problem, 0);
    }
  }
  expect_all_ran(harness);
}

}  // namespace
}  // namespace faltung::test
