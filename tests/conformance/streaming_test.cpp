// Norms, means and folded filters against their definitions in f64, in guarded memory.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "faltung/faltung.hpp"
#include "support/block_reference.hpp"
#include "support/host_tensor.hpp"
#include "support/reference.hpp"
#include "support/streaming_fixture.hpp"
#include "support/test_data.hpp"
#include "support/workbench.hpp"

namespace faltung::test {
namespace {

class Streaming : public StreamingFixture {
 protected:
  void check_norm(const Normalization& norm, double mean, bool is_in_place) {
    const Values x = place_random(norm.x, mean);
    const Values scale = norm.scale ? place_random(*norm.scale) : Values{1};
    const Values shift = norm.shift ? place_random(*norm.shift) : Values{0};
    const GuardedTensor& out =
        is_in_place ? *(tensors.end() - std::ssize(addresses)) : place(norm.y);
    if (is_in_place) addresses.push_back(addresses.front());
    run(norm);
    const Values y = out.values();
    const std::size_t rows = norm.x.shape[0] * norm.x.shape[1];
    const std::size_t size = x.size() / norm.x.shape[0] / std::max<std::int64_t>(norm.groups, 1);
    for (std::size_t first = 0; first < x.size(); first += size) {
      double centre = 0;
      double variance = 0;
      for (std::size_t at = first; at < first + size; ++at) centre += x[at] / double(size);
      for (std::size_t at = first; at < first + size; ++at)
        variance += (x[at] - centre) * (x[at] - centre) / double(size);
      const double factor = norm.groups > 0 ? 1 / std::sqrt(variance + norm.epsilon) : 1;
      if (norm.groups == 0) centre = 0;
      for (std::size_t at = first; at < first + size; ++at) {
        const std::size_t row = at / (x.size() / rows);
        const double gain = factor * scale[row % scale.size()];
        const double added = shift[row % shift.size()];
        const double sum = (x[at] - centre) * gain + added;
        const double expected = activated(norm.activation, norm.slope, sum);
        // The mean is rounded to f32, as the values of that type are.
        const double slack = 0x1p-23 * std::abs(centre * gain) +
                             4e-6 * (std::abs(sum) + std::abs(added) + std::abs(gain)) + 0x1p-24;
        ASSERT_NEAR(y[at], expected, rounding_of(norm.x.dtype) * std::abs(expected) + slack) << at;
      }
    }
  }
};

TEST_P(Streaming, NormsOfEveryWidthTypeAndActivation) {
  const std::vector<std::pair<Dims, std::int64_t>> cases{
      {{2, 32, 9, 7}, 8},    {{1, 96, 70, 41}, 32}, {{3, 7, 300}, 7},       {{2, 20, 3, 4, 5}, 1},
      {{1, 8, 190, 200}, 1}, {{2, 1304, 3, 2}, 4},  {{2, 264, 11, 5}, 264}, {{5, 48, 1, 1}, 3},
      {{3, 72, 6, 6}, 0},    {{2, 1, 50}, 1}};
  for (std::size_t turn = 0; turn < 2 * cases.size(); ++turn) {
    const auto& [shape, groups] = cases[turn % cases.size()];
    SCOPED_TRACE(turn);
    const DType dtype = streamed_types.at(turn % 3);
    Normalization norm{image_of_shape(dtype, shape), image_of_shape(dtype, shape), groups};
    norm.activation = static_cast<Activation>(turn * 7 % cases.size());
    norm.slope = 0.2;
    if (turn % 4 != 3) norm.scale = TensorDesc::packed(dtype, shape[1]);
    if (turn % 4 == 0) norm.scale = TensorDesc::packed(DType::f32, {shape[0], shape[1]});
    if (turn % 5 != 0) norm.shift = TensorDesc{streamed_types.at(turn / 2 % 3), shape[1], -2};
    if (turn % 7 == 3) norm.x.alignment = norm.y.alignment = int(size_of(dtype));
    check_norm(norm, 1, turn % 2 == 1);
    tensors.clear();
  }
}

TEST_P(Streaming, AMeanFarFromZeroCostsNoAccuracy) {
  const TensorDesc image = image_of_shape(DType::f32, {2, 16, 90, 100});
  check_norm({image, image, 4}, 1000, false);
}

TEST_P(Streaming, ANanStaysInItsGroupAndAnInfiniteMeanIsInfinite) {
  const TensorDesc image = image_of_shape(DType::bf16, {2, 16, 50});
  Values x(image.element_count(), 1);
  // The first pixel of channel 5.
  x[250] = std::numeric_limits<double>::infinity();
  place(image, x);
  const GuardedTensor& y = place(image);
  run(Normalization{image, image, 4});
  for (std::size_t at = 0; const double value : y.values())
    EXPECT_TRUE(at++ / 200 == 1 ? std::isnan(value) : value == 0) << at;

  place(image, x);
  const TensorDesc pixel = image_of_shape(DType::bf16, {2, 16, 1});
  const GuardedTensor& means = place(pixel);
  run(ImageMean{image, pixel});
  Values expected(32, 1);
  expected[5] = x[250];
  EXPECT_EQ(means.values(), expected);
}

TEST_P(Streaming, Means) {
  for (std::size_t turn = 0;
       const Dims& shape :
       {Dims{3, 24, 7, 7}, {1, 16, 130, 131}, {2, 1152, 3, 3}, {2, 5, 40000}, {9, 96, 4, 20, 9}}) {
    const DType dtype = streamed_types.at(turn++ % 3);
    Dims pixel = shape;
    for (int axis = 2; axis < pixel.size(); ++axis) pixel[axis] = 1;
    const ImageMean mean{image_of_shape(dtype, shape), image_of_shape(dtype, pixel)};
    const Values x = place_random(mean.x, 3);
    const GuardedTensor& y = place(mean.y);
    run(mean);
    const Values means = y.values();
    Values expected(means.size());
    const std::size_t pixels = x.size() / means.size();
    for (std::size_t at = 0; at < x.size(); ++at) expected[at / pixels] += x[at] / double(pixels);
    EXPECT_THAT(means, testing::Pointwise(testing::DoubleNear(4 * rounding_of(dtype)), expected));
  }
}

TEST_P(Streaming, ChannelNormsOfEveryWidth) {
  for (std::size_t turn = 0;
       const std::int64_t channels : {96, 1, 7, 24, 384, 130, 1000, 2056, 8192, 301}) {
    SCOPED_TRACE(turn);
    const DType dtype = streamed_types.at(turn % 3);
    const TensorDesc image =
        image_of_shape(dtype, {2, channels, turn == 0 ? 150000 / channels : 37});
    const ChannelNorm norm{image,
                           image,
                           {static_cast<NormKind>(1 + turn / 2 % 3), 1e-3, 2},
                           TensorDesc::packed(DType::f32, channels),
                           TensorDesc{dtype, channels, -1},
                           static_cast<Activation>(turn)};
    // In f32, a thousand times the deviation.
    const Values x = place_random(image, dtype == DType::f32 ? 1000 : 1);
    const Values scale = place_random(TensorDesc::packed(DType::f32, channels));
    const Values shift = place_random({dtype, channels, -1});
    const GuardedTensor& out = place(image);
    run(norm);
    const Values y = out.values();
    const std::int64_t pixels = image.shape[2];
    for (std::int64_t pixel = 0; pixel < 2 * pixels; ++pixel) {
      const auto at = [&](std::int64_t channel) {
        return (pixel / pixels * channels + channel) * pixels + pixel % pixels;
      };
      double mean = 0;
      double squares = 0;
      for (std::int64_t channel = 0; channel < channels && norm.norm.kind == NormKind::layer;
           ++channel)
        mean += x[at(channel)] / double(channels);
      for (std::int64_t channel = 0; channel < channels; ++channel)
        squares += std::pow(x[at(channel)] - mean, 2);
      const double divisor = norm.norm.kind == NormKind::l2
                                 ? std::max(std::sqrt(squares), 1e-3)
                                 : std::sqrt(squares / double(channels) + 1e-3);
      for (std::int64_t channel = 0; channel < channels; ++channel) {
        const double product = (x[at(channel)] - mean) / divisor * 2 * scale[channel];
        const double expected = activated(norm.activation, norm.slope, product + shift[channel]);
        ASSERT_NEAR(y[at(channel)], expected,
                    rounding_of(dtype) * std::abs(expected) +
                        4e-6 * (1 + std::abs(product) + std::abs(shift[channel])));
      }
    }
    tensors.clear();
    ++turn;
  }
}

TEST_P(Streaming, StatisticsOfAMeanFarFromZero) {
  const TensorDesc image = image_of_shape(DType::f32, {3, 12, 90, 100});
  for (const std::int64_t groups : {0, 4}) {
    const Values x = place_random(image, 1000);
    const TensorDesc desc =
        TensorDesc::packed(DType::f32, groups == 0 ? Dims(12) : Dims{3, groups});
    const GuardedTensor& means = place(desc);
    const GuardedTensor& variances = place(desc);
    run(ImageStatistics{image, groups});
    const Problem writer(Pass::forward, {.x = image,
                                         .w = TensorDesc::packed(DType::f32, {12, 12, 1, 1}),
                                         .mean = desc,
                                         .variance = desc});
    const auto [mean, variance] = statistics_of(writer, x);
    EXPECT_THAT(means.values(), testing::Pointwise(testing::DoubleNear(1e-4), mean));
    EXPECT_THAT(variances.values(), testing::Pointwise(testing::DoubleNear(1e-5), variance));
  }
}

TEST_P(Streaming, AMapJoinsScalesUpsamplesAndPads) {
  const auto row = [](std::int64_t length) {
    return TensorDesc::packed(DType::f16, {1, 1, length});
  };
  const ImageMap map{.x = row(2),
                     .y = row(9),
                     .prologue = {Activation::relu, 0, PaddingMode::reflect, 2, JoinAxis::time},
                     .padding = 2,
                     .x2 = row(1),
                     .scale = TensorDesc::packed(DType::f32, 1),
                     .addends = {{row(9), 0.5}}};
  place(row(2), {1, -2});
  place(row(1), {3});
  place(TensorDesc::packed(DType::f32, 1), {10});
  place(row(9), {2, 2, 2, 2, 2, 2, 2, 2, 4});
  const GuardedTensor& y = place(map.y);
  run(map);
  EXPECT_THAT(y.values(), testing::ElementsAre(0, 11, 11, 11, 0, 0, 31, 31, 32));
}

TEST_P(Streaming, AMapWritesAnImageThatNoCacheHolds) {
  constexpr std::size_t repeats = 1024;
  const ImageMap map{.x = image_of_shape(DType::f32, {1, 16, 1024}),
                     .y = image_of_shape(DType::f32, {1, 16, 1024 * repeats}),
                     .prologue = {.upsample = repeats}};
  const Values x = place_random(map.x);
  const GuardedTensor& y = place(map.y);
  run(map);
  const Values values = y.values();
  for (std::size_t at = 0; at < values.size(); ++at) ASSERT_EQ(values[at], x[at / repeats]) << at;
}

TEST_P(Streaming, AFoldCanLeaveTheFilter) {
  const TensorDesc vector = TensorDesc::packed(DType::bf16, 3);
  const Folding folding{
      .w = image_of_shape(DType::bf16, {3, 8, 1}),
      .folded = TensorDesc::packed(DType::f32, 3),
      .terms = {{ChannelTerm::Kind::add, vector}, {ChannelTerm::Kind::divide, vector}},
      .leaves_filter = true};
  place_random(folding.w);
  place(vector, {1, 2, 3});
  place(vector, {2, 4, 3});
  const GuardedTensor& scale = place(folding.folded);
  const GuardedTensor& bias = place(vector);
  run(std::vector{folding});
  EXPECT_THAT(scale.values(), testing::ElementsAre(0.5, 0.25, 1.0F / 3));
  EXPECT_THAT(bias.values(), testing::ElementsAre(0.5, 0.5, 1));
}

TEST_P(Streaming, AFoldCanKeepItsBiasInF32) {
  const TensorDesc w = image_of_shape(DType::bf16, {2, 8, 1});
  const TensorDesc vector = TensorDesc::packed(DType::bf16, 2);
  const Folding folding{.w = w,
                        .folded = w,
                        .terms = {{ChannelTerm::Kind::add, vector, 0x1p-12}},
                        .has_wide_bias = true};
  const Values weights = place_random(w);
  place(vector, {1, 2});
  const GuardedTensor& folded = place(w);
  const GuardedTensor& bias = place(TensorDesc::packed(DType::f32, 2));
  run(std::vector{folding});
  EXPECT_EQ(folded.values(), weights);
  EXPECT_THAT(bias.values(), testing::ElementsAre(1 + 0x1p-12, 2 + 0x1p-12));
}

// A folded filter is right if its convolution equals the steps that it stands for.
Values convolved(const Dims& image, const Values& x, const Dims& filter, const Values& w,
                 const Options& options, bool is_transposed) {
  const Operands operands{TensorDesc::packed(DType::f64, image),
                          TensorDesc::packed(DType::f64, filter)};
  OperandValues values;
  values_of(values, is_transposed ? Operand::y : Operand::x) = x;
  values_of(values, Operand::w) = w;
  return reference(is_transposed ? Problem::transposed(operands, options)
                                 : Problem(Pass::forward, operands, options),
                   values)
      .values;
}

TEST_P(Streaming, FoldsBatchNormsIntoManyFiltersAtOnce) {
  using Kind = ChannelTerm::Kind;
  const std::array shapes{Dims{24, 16, 3, 3}, Dims{600, 1, 5}, Dims{6, 3, 2, 1, 3},
                          Dims{40, 1032, 1}, Dims{16, 8, 4, 4}};
  std::vector<Folding> foldings;
  std::vector<std::vector<Values>> given;
  std::vector<const GuardedTensor*> results;
  for (std::size_t turn = 0; turn < 20; ++turn) {
    const Dims& shape = shapes.at(turn % shapes.size());
    const DType from = turn < 14 ? DType::bf16 : streamed_types.at(turn % 3);
    const DType to = turn < 14 || from == DType::f32 ? streamed_types.at(turn < 18) : from;
    Folding& folding = foldings.emplace_back(
        Folding{TensorDesc::packed(from, shape, turn % 2 == 0 ? Layout::oihw : Layout::ohwi),
                TensorDesc::packed(to, shape, turn % 3 == 0 ? Layout::oihw : Layout::ohwi)});
    folding.is_transposed = turn % 4 == 2;
    folding.groups = turn % 3 == 2 ? 2 : 1;
    const std::int64_t channels = folding.is_transposed ? shape[1] * folding.groups : shape[0];
    const TensorDesc vector = TensorDesc::packed(streamed_types.at(turn % 3), channels);
    folding.terms = {{Kind::add, vector},
                     {Kind::subtract, vector},
                     {Kind::divide_by_root, vector, 0.25},
                     {Kind::multiply, TensorDesc::packed(DType::f32, 1)},
                     {Kind::divide, {}, 3}};
    std::vector<Values>& values = given.emplace_back(1, place_random(folding.w));
    for (std::size_t term = 0; term < 4; ++term)
      values.push_back(place_random(folding.terms[term].values.value_or(vector), 3, 0.5));
    results.push_back(&place(folding.folded));
    results.push_back(&place(TensorDesc::packed(to, channels)));
  }
  run(foldings);
  for (std::size_t turn = 0; turn < foldings.size(); ++turn) {
    const Folding& folding = foldings[turn];
    const std::vector<Values>& values = given[turn];
    const Values folded = results[2 * turn]->values();
    const Values bias = results[2 * turn + 1]->values();
    const double rounding = rounding_of(folding.folded.dtype);
    const Dims& shape = folding.w.shape;
    const auto row = std::int64_t(folded.size()) / shape[0];
    for (std::int64_t at = 0; at < std::ssize(folded); ++at) {
      const std::int64_t group = at / row / (shape[0] / folding.groups);
      const std::int64_t channel =
          folding.is_transposed ? group * shape[1] + at % row / (row / shape[1]) : at / row;
      const double scale = values[4][0] / std::sqrt(values[3][channel] + 0.25) / 3;
      const double weight = values[0][at] * scale;
      const double shift = (values[1][channel] - values[2][channel]) * scale;
      ASSERT_NEAR(folded[at], weight, rounding * std::abs(weight) + 0x1p-24) << turn << " " << at;
      ASSERT_NEAR(bias[channel], shift, rounding * std::abs(shift) + 0x1p-24) << turn;
    }
  }
}

TEST_P(Streaming, AFoldedUpsamplingIsATransposedConvolution) {
  const Dims image{1, 8, 3, 4};
  const Dims filter{5, 8, 3, 2};
  const Dims transposed{8, 5, 4, 4};
  for (const Dims& strides : {Dims{1, 128, 32, 8}, Dims{80, 16, 4, 1}}) {
    const Folding folding{.w = TensorDesc::packed(DType::f32, filter),
                          .folded = {DType::f32, transposed, strides},
                          .upsample = {2, 3}};
    const Values w = place_random(folding.w);
    const GuardedTensor& folded = place(folding.folded);
    const GuardedTensor& bias = place(TensorDesc::packed(DType::f32, 5));
    run(std::vector{folding});
    Values x(96);
    for (double& value : x) value = std::normal_distribution()(random);
    Values upsampled(x.size() * 6);
    for (std::size_t at = 0; at < upsampled.size(); ++at)
      upsampled[at] = x[at / 24 * 4 + at % 12 / 3];
    EXPECT_THAT(
        convolved(image, x, transposed, folded.values(), {.stride = {2, 3}, .padding = {1, 1}},
                  true),
        testing::Pointwise(testing::DoubleNear(1e-5), convolved({1, 8, 6, 12}, upsampled, filter, w,
                                                                {.padding = {1, 0}}, false)));
    EXPECT_THAT(bias.values(), testing::Each(0));
  }
}

TEST_P(Streaming, BadInputIsNamed) {
  const TensorDesc image = image_of_shape(DType::f32, {2, 6, 4});
  const auto planning = [&](const StreamingOp& op) {
    return [this, op] { engine.plan(op, GetParam()); };
  };
  EXPECT_THAT(planning(Normalization{image, image, 4}), is_rejected_with("a divisor of the 6"));
  EXPECT_THAT(planning(Normalization{TensorDesc::packed(DType::f32, image.shape), image}),
              is_rejected_with("expected packed nhwc"));
  EXPECT_THAT(
      planning(Normalization{.x = image, .y = image, .scale = TensorDesc::packed(DType::f32, 4)}),
      is_rejected_with("the scale has shape 4, expected 6 or 2x6"));
  EXPECT_THAT(planning(ChannelNorm{image, image, {}}), is_rejected_with("norm is none"));
  EXPECT_THAT(planning(ImageStatistics{image, 4}), is_rejected_with("a divisor of the 6"));
  EXPECT_THAT(planning(ImageMap{.x = image, .y = image, .prologue = {.upsample = 2}}),
              is_rejected_with("expected 2x6x8"));
  EXPECT_THAT(planning(ImageMean{image, image}), is_rejected_with("2x6x1"));
  EXPECT_THAT(planning(std::vector{Folding{.w = image, .folded = image, .upsample = 2}}),
              is_rejected_with("6x2x5"));
  const StreamingPlan plan = engine.plan(Normalization{image, image}, GetParam());
  const auto* const x =
      static_cast<const float*>(place(image_of_shape(DType::f32, {4, 6, 4})).data());
  const auto running = [&](const std::vector<const void*>& given) {
    return [&plan, given] { plan.run(given, nullptr); };
  };
  EXPECT_THAT(running({x}), is_rejected_with("got 1 addresses, expected 2"));
  EXPECT_THAT(running({x, x + 4}), is_rejected_with("y overlaps x"));
  EXPECT_THAT(running({x, nullptr}), is_rejected_with("y is null"));
}

TEST_P(Streaming, EveryAlgorithmTakesAResidualFromElsewhere) {
  const Problem problem = Problem::parse(
      "x=2x16x6x8 w=16x16x1x1 layout=nhwc bias=1 beta=-1 activation=relu allow_tf32=1");
  OperandValues values;
  Tensors given;
  for (const OperandEntry& entry : problem.operands()) {
    Values& integers = values_of(values, entry.operand) = Values(entry.desc.element_count());
    for (double& value : integers) value = double(random() % 7) - 3;
    given.set_address(entry, place(entry.desc, integers).data());
  }
  given.residual = given.out;
  int runs = 0;
  for (const char* name : {"simple", "implicit_gemm", "grouped", "cudnn", "cublaslt"}) {
    if (!engine.supports(problem, GetParam(), name)) continue;
    const GuardedTensor& y = place(problem.y());
    given.out = y.data();
    engine.with({.mode = Select::heuristic, .pins = {name}}).plan(problem, GetParam()).run(given);
    EXPECT_EQ(y.values(), reference(problem, values).values) << name;
    ++runs;
  }
  EXPECT_GE(runs, 2);
  const auto running = [&](const char* fields) {
    return [&, text = std::string("x=2x16x6x4 w=16x16x1x1 ") + fields] {
      engine.with({.mode = Select::heuristic}).plan(Problem::parse(text), GetParam()).run(given);
    };
  };
  EXPECT_THAT(running("bias=1"), is_rejected_with("with a beta"));
  EXPECT_THAT(running("bias=1 beta=1 y_strides=768x48x8x2"), is_rejected_with("without gaps"));
}

INSTANTIATE_TEST_SUITE_P(On, Streaming, OnEachDevice::all(), OnEachDevice::name_of);

}  // namespace
}  // namespace faltung::test
