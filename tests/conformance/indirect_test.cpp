// The algorithm `indirect`, which few of the random problems reach.
#include <fmt/core.h>
#include <omp.h>

#include <cmath>
#include <random>

#include "conformance/cpu_fixture.hpp"
#include "cpu/kernels/indirect.hpp"
#include "problem/element.hpp"

namespace faltung::test {
namespace {

// Channels last, and enough of them for whole vectors, for edges and for several chains.
Problem channels_last_problem(std::uint64_t seed, DType dtype) {
  std::mt19937_64 random(seed);
  const auto one_of = [&]<class Value>(std::initializer_list<Value> values) {
    return *(values.begin() + random() % values.size());
  };
  const bool is_depthwise = seed % 3 == 0;
  const auto even = [&](std::int64_t count) {
    return count + (dtype == DType::bf16 ? count % 2 : 0);
  };
  const std::int64_t groups =
      is_depthwise ? even(one_of({16, 16, 21, 48, 139})) : one_of({1, 1, 1, 2});
  const auto fan = [&] {
    return is_depthwise ? 1 : even(one_of({1, 3, 4, 5, 16, 24, 33, 48, 80}));
  };
  const std::int64_t fan_in = seed % 9 == 1 ? 270 : fan();
  Dims x{one_of({1, 2}), groups * fan_in};
  Dims w{groups * fan(), fan_in};
  Options options{.stride = Dims(), .padding = Dims(), .dilation = Dims(), .groups = groups};
  const int axes = one_of({1, 1, 2, 2, 2, 3});
  for (int axis = axes; axis > 0; --axis) {
    const bool is_long = axis == 1 && (is_depthwise || axes == 1);
    w.push_back(is_long ? one_of({1, 2, 3, 3, 4, 5, 7, 11}) : one_of({1, 1, 2, 3}));
    options.stride.push_back(one_of({1, 1, 1, 2, 2, 3}));
    options.dilation.push_back(one_of({1, 1, 1, 2}));
    options.padding.before.push_back(one_of({0, 0, 1, 3, -1}));
    options.padding.after.push_back(one_of({0, 0, 1, 2}));
    const std::int64_t span = (w[w.size() - 1] - 1) * options.dilation[axes - axis] + 1;
    x.push_back(span + (axes == 1 ? one_of({1, 13, 40, 190}) : one_of({1, 2, axis == 1 ? 14 : 3})));
  }
  const Pass pass =
      seed % 6 == 3 ? Pass::backward_filter : one_of({Pass::forward, Pass::backward_data});
  Operands operands{TensorDesc::packed(dtype, x, Layout::nhwc),
                    TensorDesc::packed(dtype, w, one_of({Layout::nchw, Layout::nhwc}))};
  if (pass != Pass::backward_filter && one_of({true, false}))
    operands.bias = TensorDesc::packed(dtype, pass == Pass::forward ? w[0] : x[1]);
  options.flip = one_of({false, false, true});
  options.alpha = one_of({1.0, 1.0, -2.0});
  options.beta = one_of({0.0, 0.0, 1.0});
  if (pass == Pass::backward_filter) return {pass, operands, options};
  options.activation =
      one_of({Activation::none, Activation::relu, Activation::silu, Activation::leaky_relu});
  options.slope = 0.2;
  return {pass, operands, options};
}

// Results that fill whole vectors, of pointwise layers and of images with a few channels.
Problem whole_strips_problem(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto one_of = [&]<class Value>(std::initializer_list<Value> values) {
    return *(values.begin() + random() % values.size());
  };
  const bool is_thin = seed % 2 == 0;
  const std::int64_t groups = one_of({1, 1, 1, 2});
  const std::int64_t fan_in = is_thin ? one_of({1, 2, 3, 4}) : one_of({16, 19, 48, 300});
  Dims x{one_of({1, 1, 3}), groups * fan_in};
  Dims w{groups * one_of({16, 48, 80, 112}), fan_in};
  Options options{.stride = Dims(), .padding = Dims(), .dilation = Dims(), .groups = groups};
  for (int axis = one_of({1, 2, 2, 3}); axis > 0; --axis) {
    const std::int64_t taps = !is_thin ? 1 : axis == 1 ? one_of({2, 3, 7}) : one_of({1, 2, 3});
    options.stride.push_back(one_of({1, 1, 2}));
    options.dilation.push_back(axis == 1 ? 1 : one_of({1, 2}));
    options.padding.before.push_back(is_thin ? one_of({0, 1, 8, -1}) / (axis == 1 ? 1 : 4) : 0);
    options.padding.after.push_back(is_thin ? one_of({0, 1}) : 0);
    w.push_back(taps);
    x.push_back(2 * taps - 1 + (is_thin ? 1 : 0) + one_of({0, 0, 1, axis == 1 ? 30 : 3}));
  }
  const auto layout = [&] { return one_of({Layout::nchw, Layout::nhwc}); };
  Operands operands{TensorDesc::packed(DType::f32, x, is_thin ? layout() : Layout::nhwc),
                    TensorDesc::packed(DType::f32, w, layout())};
  if (one_of({true, false})) operands.bias = TensorDesc::packed(DType::f32, w[0]);
  options.flip = one_of({false, true});
  options.beta = one_of({0.0, 1.0});
  options.activation = one_of({Activation::none, Activation::relu6, Activation::silu});
  const Dims y = Problem(Pass::forward, operands, options).y().shape;
  operands.y = TensorDesc::packed(DType::f32, y, Layout::nhwc);
  return {Pass::forward, operands, options};
}

void check_channels_last(Backend& backend, std::uint64_t first_seed, int count,
                         DType dtype = DType::f32) {
  Harness harness(backend, only("indirect"), Coverage::all);
  for (std::uint64_t seed = first_seed; seed < first_seed + count; ++seed)
    harness.check(channels_last_problem(seed, dtype), seed);
  EXPECT_GT(harness.runs_of("indirect"), count / 2);
}

TEST_P(SimdTarget, ChannelsLastInPlace) {
  check_channels_last(*backend, 0, share_of(600));
  // Sums of several chains, with the lanes along the image's channels and in a filter's gradient.
  Harness all(*backend, only("indirect"), Coverage::all);
  for (const char* text : {"x=1x4200x3 w=2x4200x2", "x=1x100x50 w=3x100x45",
                           "backward_filter x=2x19x1500 w=19x1x3 groups=19"}) {
    all.check(Problem::parse(fmt::format("{} layout=nhwc", text)), 0);
  }
  EXPECT_EQ(all.runs_of("indirect"), 5);
}

TEST_P(SimdTarget, SumsThatNeedAllLanes) {
  const Index terms = 16384 * cpu::indirect_kernels().lanes;
  Harness all(*backend, only("indirect"), Coverage::all);
  for (const Index taps : {1, 512})
    all.check(
        Problem::parse(fmt::format("x=1x{0}x{1} w=2x{0}x{1} layout=nhwc", terms / taps, taps)), 1);
  EXPECT_GE(all.runs_of("indirect"), 2);
}

TEST_P(SimdTarget, ResultsInWholeStrips) {
  Harness all(*backend, only("indirect"), Coverage::all);
  const int count = share_of(300);
  for (int seed = 0; seed < count; ++seed) all.check(whole_strips_problem(seed), seed);
  all.check(Problem::parse("backward_data x=2x16x5x9 w=3x16x3x3 pad=1 layout=nhwc"), 0);
  EXPECT_GT(all.runs_of("indirect"), count * 3 / 4);
}

TEST_P(SimdTarget, ChannelsFirstByWayOfCopies) {
  Harness all(*backend, only("indirect"), Coverage::all);
  const std::array layers{
      "x=2x70x3x4 w=72x70x3x2 pad=2", "x=2x40x4x5 w=36x20x5x5 groups=2 stride=2 pad=4",
      "x=1x16x300 w=9x16x9 pad=-1:40 dilation=2", "x=2x17x3x4x5 w=8x17x3x3x3 pad=1"};
  const std::array epilogues{"", "bias=1 activation=relu",
                             "alpha=-2 beta=3 activation=silu flip=1"};
  for (const char* layer : layers) {
    for (int turn = 0; turn < (is_best ? 6 : 2); ++turn) {
      const int before = all.runs_of("indirect");
      const std::string text = fmt::format("{} {} {}", turn % 2 == 0 ? "forward" : "backward_data",
                                           layer, epilogues[turn / 2]);
      all.check(Problem::parse(text), turn);
      EXPECT_GT(all.runs_of("indirect"), before) << text;
    }
  }
}

TEST(CpuConformance, CopiesOfAFewSamplesAtATime) {
  const auto backend = cpu::make_backend();
  const Problem problem = Problem::parse("x=6x128x50x50 w=96x128x1x1 beta=1");
  const Registry registry = only("indirect");
  const Config config = registry[0]->offer(problem).configs.at(0);
  EXPECT_LT(registry[0]->plan(problem, config, {})->workspace_bytes(), 4 << 20);
  Harness harness(*backend, only("indirect"));
  harness.check(problem, 0);
  EXPECT_EQ(harness.runs_of("indirect"), 1);
}

TEST_P(SimdTarget, PairsOfBf16) {
  check_channels_last(*backend, 0, 2 * share_of(300), DType::bf16);
  Harness all(*backend, only("indirect"), Coverage::all);
  // The longest sum, on equal terms.
  all.check(Problem::parse("x=1x4096x5 w=2x4096x4 layout=nhwc dtype=bf16"), 2);
  EXPECT_EQ(all.runs_of("indirect"), 2);
}

// Of a pointwise layer with that many inputs and two outputs.
std::vector<BFloat16> multiply_in_bf16(const std::vector<BFloat16>& x,
                                       const std::vector<BFloat16>& w) {
  const std::size_t inputs = w.size() / 2;
  const Problem problem = Problem::parse(
      fmt::format("x=1x{0}x{1} w=2x{0}x1 layout=nhwc dtype=bf16", inputs, x.size() / inputs));
  const Registry registry = only("indirect");
  const ExecutablePtr plan =
      registry[0]->plan(problem, registry[0]->offer(problem).configs.at(0), {});
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };
  std::vector<Line> workspace(plan->workspace_bytes() / sizeof(Line) + 1);
  std::vector<BFloat16> y(x.size() / inputs * 2);
  plan->run({.x = x.data(), .w = w.data(), .out = y.data()}, workspace.data(), {});
  return y;
}

// The processor's own product of pairs takes each of these for 0.
TEST_P(SimdTarget, SubnormalFactorsAndProductsOfBf16Count) {
  constexpr int inputs = 1024;
  for (const auto& [of_x, of_w] : {std::pair(-130, 20), std::pair(20, -130), std::pair(-64, -64)}) {
    const auto y =
        multiply_in_bf16(std::vector(inputs, BFloat16(std::ldexp(1.0F, of_x))),
                         std::vector(2 * std::size_t{inputs}, BFloat16(std::ldexp(1.0F, of_w))));
    EXPECT_EQ(float(y[0]), std::ldexp(float{inputs}, of_x + of_w)) << of_x << " " << of_w;
  }
}

TEST_P(SimdTarget, ALoneSubnormalNumberOfBf16CountsAnywhere) {
  constexpr std::size_t inputs = 22;
  const std::vector w(2 * inputs, BFloat16(0x1p20F));
  for (std::size_t place = 0; place < 7 * inputs; ++place) {
    std::vector x(7 * inputs, BFloat16(0.0F));
    x[place] = BFloat16(-0x1p-130F);
    EXPECT_EQ(float(multiply_in_bf16(x, w)[place / inputs * 2]), -0x1p-110F) << place;
  }
}

TEST_P(SimdTarget, ASubnormalPixelOfBf16ChangesNoOther) {
  constexpr std::size_t inputs = 512;
  std::mt19937 random(0);
  const auto draw = [&](std::size_t count) {
    std::vector<BFloat16> values(count);
    for (BFloat16& one : values) one = BFloat16(std::normal_distribution<float>()(random));
    return values;
  };
  std::vector<BFloat16> x = draw(40 * inputs);
  std::vector<BFloat16> w = draw(2 * inputs);
  // The halves cancel, and leave just the errors of rounding.
  for (std::size_t at = 0; at < x.size(); ++at) {
    if (at % inputs < inputs / 2) continue;
    x[at] = x[at - inputs / 2];
    if (at < w.size()) w[at] = BFloat16(-w[at - inputs / 2]);
  }
  const std::vector<BFloat16> usual = multiply_in_bf16(x, w);
  x[0].bits = 1;
  const std::vector<BFloat16> changed = multiply_in_bf16(x, w);
  EXPECT_TRUE(std::ranges::any_of(usual, [](float one) { return one != 0; }));
  for (std::size_t at = 2; at < usual.size(); ++at)
    EXPECT_EQ(changed[at].bits, usual[at].bits) << at;
}

// Few enough for an unoptimised build with sanitizers.
TEST(CpuConformance, AFewProblemsWithChannelsLast) {
  const auto backend = cpu::make_backend();
  for (const DType dtype : {DType::f32, DType::bf16}) check_channels_last(*backend, 3002, 6, dtype);
}

TEST(CpuConformance, ChannelsLastOnAnyNumberOfThreads) {
  const int usual = omp_get_max_threads();
  const auto backend = cpu::make_backend();
  for (const int threads : {1, 3, 7}) {
    omp_set_num_threads(threads);
    check_channels_last(*backend, std::uint64_t{1000} * threads, 30);
    check_channels_last(*backend, std::uint64_t{1000} * threads, 12, DType::bf16);
  }
  omp_set_num_threads(usual);
}

}  // namespace
}  // namespace faltung::test
