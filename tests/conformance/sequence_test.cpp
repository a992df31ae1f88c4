// A sequence against its layers run one by one as plain sums. On small integers they agree exactly.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "faltung/faltung.hpp"
#include "runtime/threads.hpp"
#include "support/simd_target.hpp"
#include "support/tier.hpp"

namespace faltung::test {
namespace {

using Floats = std::vector<float>;

std::vector<Problem> random_layers(std::mt19937_64& random) {
  const auto one_of = [&](std::initializer_list<int> values) {
    return *(values.begin() + random() % values.size());
  };
  Dims x{one_of({1, 1, 2, 9}), one_of({16, 20}), one_of({1, 5, 16, 27}), one_of({3, 9, 50})};
  std::vector<Problem> layers;
  if (one_of({0, 0, 1}) == 1) {
    layers.push_back(Problem::parse(fmt::format(
        "x={0}x3x{1}x{2} w=16x3x3x3 stride=2 pad=1 y_strides={3}x1x{4}x16 activation=relu6", x[0],
        2 * x[2], 2 * x[3], 16 * x[2] * x[3], 16 * x[3])));
    x[1] = 16;
  }
  for (int left = one_of({1, 2, 3, 3, 4}); left > 0; --left) {
    const bool is_depthwise = one_of({0, 1}) == 1;
    const std::int64_t taps = one_of({1, 1, 2, 3, is_depthwise ? 5 : 1});
    const std::int64_t dilation = one_of({1, 1, 2});
    const std::int64_t span = (taps - 1) * dilation + 1;
    const std::int64_t before = one_of({0, 1, 4, x[2] > 1 ? -1 : 0});
    const Dims w{is_depthwise ? x[1] : one_of({16, 20, 40}), is_depthwise ? 1 : x[1], taps, taps};
    const Options options{
        .stride = one_of({1, 1, 2, 3}),
        .padding = Padding::uneven({before, span / 2},
                                   {std::max<std::int64_t>(span - x[2] - before, 1), span / 2}),
        .dilation = dilation,
        .groups = is_depthwise ? x[1] : 1,
        .beta = left == 1 && !is_depthwise ? one_of({0, 1, -2}) : 0.0,
        .activation = one_of({0, 1}) == 0 && left == 1 ? Activation::none : Activation::relu6};
    Operands operands{TensorDesc::packed(DType::f32, x, Layout::nhwc),
                      TensorDesc::packed(DType::f32, w)};
    if (one_of({0, 1}) == 1) operands.bias = TensorDesc::packed(DType::f32, w[0]);
    operands.y = TensorDesc::packed(DType::f32, Problem(Pass::forward, operands, options).y().shape,
                                    Layout::nhwc);
    x = layers.emplace_back(Pass::forward, operands, options).y().shape;
  }
  return layers;
}

struct alignas(64) Line {
  std::array<float, 16> values;
};

std::vector<Line> workspace_for(const Sequence& sequence) {
  Line leftovers{};
  leftovers.values.fill(NAN);
  return {sequence.workspace_bytes() / sizeof(Line) + 1, leftovers};
}

void check_sequence(Engine& engine, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto integers = [&](const TensorDesc& desc) {
    Floats values(desc.element_count());
    for (float& value : values) value = float(random() % 5) - 2;
    return values;
  };
  const std::vector<Problem> layers = random_layers(random);
  const TeamSizeScope threads(static_cast<int>(1 + seed % 4));
  Sequence sequence(layers);
  const Floats x = integers(layers.front().x());
  const Floats residual = integers(layers.back().y());
  Floats expected = x;
  std::vector<Floats> biases(layers.size());
  std::vector<const void*> addresses(layers.size());
  for (std::size_t at = 0; const Problem& layer : layers) {
    const Floats w = integers(layer.w());
    if (const auto& bias = layer.bias()) addresses[at] = (biases[at] = integers(*bias)).data();
    Floats y = &layer == &layers.back() ? residual : Floats(layer.y().element_count());
    engine.plan(layer).run(
        {.x = expected.data(), .w = w.data(), .bias = addresses[at], .out = y.data()});
    expected = y;
    sequence = sequence.with_filter(at++, w.data());
  }
  Floats out(expected.size(), NAN);
  sequence.run({x.data(), addresses, residual.data(), out.data()}, workspace_for(sequence).data());
  EXPECT_TRUE(out == expected) << "seed " << seed;
}

class Sequences : public OnSimdTarget {};

TEST_P(Sequences, GiveWhatTheirLayersGive) {
  Engine engine({.selection = {.mode = Select::heuristic, .pins = {.forward = "implicit_gemm"}},
                 .store = {.folder = ""}});
  for (std::uint64_t seed = 0; seed < (is_huge_tier() ? 2000U : 24U); ++seed)
    check_sequence(engine, seed);
}

INSTANTIATE_TEST_SUITE_P(CpuConformance, Sequences, OnSimdTarget::all(), OnSimdTarget::name_of);
INSTANTIATE_TEST_SUITE_P(Huge, Sequences, OnSimdTarget::all(), OnSimdTarget::name_of);

std::vector<Problem> bottleneck(int side, const char* spatial = "w=96x1x3x3 groups=96") {
  return {Problem::parse(fmt::format("x=1x16x{0}x{0} w=96x16x1x1 layout=nhwc", side)),
          Problem::parse(fmt::format("x=1x96x{0}x{0} {1} pad=1 layout=nhwc", side, spatial)),
          Problem::parse(fmt::format("x=1x96x{0}x{0} w=16x96x1x1 layout=nhwc beta=1", side))};
}

TEST(Sequence, GainsOnTallBandsOfLayersThatNoTransformWouldTake) {
  const TeamSizeScope threads(2);
  EXPECT_TRUE(Sequence::gains(bottleneck(56)));
  EXPECT_EQ(Sequence::gains(bottleneck(3)), team_size() == 1);
  EXPECT_FALSE(Sequence::gains(bottleneck(56, "w=96x96x3x3")));
  EXPECT_FALSE(Sequence::gains(bottleneck(56, "w=96x1x3x3 groups=96 stride=2")));
}

TEST(Sequence, RejectsWhatItCannotRun) {
  const auto rejects = [](const char* reason) {
    return testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(reason));
  };
  EXPECT_THAT([] { Sequence({}); }, rejects("no layer"));
  EXPECT_THAT([] { Sequence({Problem::parse("x=1x8x4x4 w=8x8x1x1")}); }, rejects("packed in nhwc"));
  EXPECT_THAT([] { Sequence(bottleneck(4, "w=96x1x3x3 groups=96 stride=2")); }, rejects("layer 1"));
  Sequence sequence(bottleneck(4));
  Floats memory(2000);
  float* const x = memory.data();
  const std::vector<const void*> biases(3);
  const auto run = [&](const SequenceTensors& tensors) {
    return [&, tensors] { sequence.run(tensors, workspace_for(sequence).data()); };
  };
  EXPECT_THAT(run({x, biases, x, x + 256}), rejects("layer 0 has no filter"));
  for (std::size_t layer = 0; layer < 3; ++layer) sequence = sequence.with_filter(layer, x);
  EXPECT_THAT([&] { sequence.with_filter(3, x); }, rejects("below 3"));
  EXPECT_THAT(run({x, biases, x, x + 240}), rejects("overlaps x"));
  EXPECT_THAT(run({x, biases, x + 272, x + 256}), rejects("a part of the residual"));
  EXPECT_THAT(run({x, biases, nullptr, x + 256}), rejects("residual"));
  EXPECT_THAT(run({x, {}, x, x + 256}), rejects("got 0 biases"));
  EXPECT_NO_THROW(run({x, biases, x, x + 256})());
}

}  // namespace
}  // namespace faltung::test
