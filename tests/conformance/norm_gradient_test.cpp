// The streaming passes of training against their definitions in f64.
#include <cmath>

#include "support/expectations.hpp"
#include "support/reference.hpp"
#include "support/streaming_fixture.hpp"

namespace faltung::test {
namespace {

class StreamingGradients : public StreamingFixture {
 protected:
  using enum NormPass::Slot;

  bool chance(int percent) { return int(random() % 100) < percent; }

  NormPass random_pass(DType dtype, const Dims& shape, int turn) {
    NormPass pass{{}, NormPass::Result(turn % 3), static_cast<Activation>(turn % 10), 0.2};
    auto& operands = pass.operands;
    const bool has_samples = chance(50);
    const auto floats = [&] {
      return TensorDesc::packed(
          DType::f32, has_samples && chance(60) ? Dims{shape[0], shape[1]} : Dims(shape[1]));
    };
    const TensorDesc image = image_of_shape(dtype, shape);
    operands[x] = image;
    if (chance(30)) operands[addend] = image;
    if (turn % 3 != 0 && chance(30)) operands[preactivation] = image;
    if (chance(75)) operands[dy] = image;
    if (operands[dy] && chance(40)) {
      Dims wider = shape;
      wider[1] += 8;
      operands[dy2] = {dtype, shape, image_of_shape(dtype, wider).strides};
    }
    for (const auto slot : {mean, scale, shift, addend_scale, gate, offset, x_factor, constant}) {
      const bool is_allowed =
          slot == addend_scale ? operands[addend].has_value() : slot < x_factor || turn % 3 == 2;
      if (is_allowed && chance(slot <= shift ? 80 : 50)) operands[slot] = floats();
    }
    if (chance(60)) operands[sum] = operands[product_sum] = floats();
    if (!operands[sum] || chance(50)) operands[y] = image;
    if (chance(10)) operands[x] = {dtype, shape, image.strides, int(size_of(dtype))};
    return pass;
  }

  // Its result at one element, and the size of what that is made of.
  static std::pair<double, double> result_of(
      const NormPass& pass, const std::function<double(NormPass::Slot, double)>& of) {
    const double distance = of(x, 0) - of(mean, 0);
    const std::array terms{distance * of(scale, 1), of(shift, 0),
                           of(addend, 0) * of(addend_scale, 1)};
    const double z = of(preactivation, terms[0] + terms[1] + terms[2]);
    const double factor = (of(dy, 1) + of(dy2, 0)) * of(gate, 1) + of(offset, 0);
    const double size =
        (1 + std::abs(terms[0]) + std::abs(terms[1]) + std::abs(terms[2])) *
        (std::abs(factor) + std::abs(of(offset, 0)) + std::abs(of(dy2, 0) * of(gate, 1)));
    if (pass.result == NormPass::Result::activation)
      return {factor * activated(pass.activation, pass.slope, z), size};
    const double gradient = gradient_through(pass.activation, pass.slope, factor, z);
    if (pass.result == NormPass::Result::gradient) return {gradient, size};
    const double pull = distance * of(x_factor, 0);
    return {gradient * of(scale, 1) + pull + of(constant, 0),
            size * std::abs(of(scale, 1)) + std::abs(pull) + std::abs(of(constant, 0))};
  }

  std::array<Values, NormPass::slots> values_after(const NormPass& pass) {
    std::array<Values, NormPass::slots> values;
    std::array<const GuardedTensor*, NormPass::slots> written{};
    for (std::size_t slot = 0; slot < NormPass::slots; ++slot) {
      const std::optional<TensorDesc>& desc = pass.operands[slot];
      const double centre = pass.operands[mean] && (slot == x || slot == mean) ? 50 : 0;
      if (desc && slot < sum) values[slot] = place_random(*desc, centre, 1.5);
      if (desc && slot >= sum) written[slot] = &place(*desc);
    }
    run(pass);
    for (const auto slot : {sum, product_sum, y})
      values[slot] = written[slot] == nullptr ? Values() : written[slot]->values();
    return values;
  }

  void check(const NormPass& pass, DType dtype, const Dims& shape) {
    const std::array<Values, NormPass::slots> values = values_after(pass);
    const std::size_t pixels = values[x].size() / (shape[0] * shape[1]);
    std::vector<std::array<double, 4>> sums(values[sum].size());
    for (std::size_t at = 0; at < values[x].size(); ++at) {
      const auto of = [&](NormPass::Slot slot, double fallback) {
        return values[slot].empty()
                   ? fallback
                   : values[slot][slot < mean ? at : at / pixels % values[slot].size()];
      };
      const auto [expected, size] = result_of(pass, of);
      const double slack = rounding_of(dtype) * std::abs(expected) + 2e-6 * size + 0x1p-24;
      if (!values[y].empty()) {
        ASSERT_NEAR(values[y][at], expected, slack) << at;
      }
      if (sums.empty()) continue;
      const double value = values[y].empty() ? expected : values[y][at];
      const double doubt = values[y].empty() ? slack : 2e-6 * std::abs(value);
      const double distance = of(x, 0) - of(mean, 0);
      auto& own = sums[at / pixels % sums.size()];
      own = {own[0] + value, own[1] + value * distance, own[2] + doubt,
             own[3] + doubt * std::abs(distance)};
    }
    for (std::size_t at = 0; at < sums.size(); ++at) {
      ASSERT_NEAR(values[sum][at], sums[at][0], sums[at][2]) << at;
      ASSERT_NEAR(values[product_sum][at], sums[at][1], sums[at][3]) << at;
    }
  }
};

TEST_P(StreamingGradients, NormPassesOfEveryKind) {
  const std::vector<Dims> shapes{{2, 32, 9, 7},   {1, 96, 40, 31}, {3, 7, 300},  {2, 20, 3, 4, 5},
                                 {2, 1304, 3, 2}, {9, 8, 100, 90}, {5, 48, 1, 1}};
  for (int turn = 0; turn < 30; ++turn) {
    SCOPED_TRACE(turn);
    const DType dtype = streamed_types.at(turn / 3 % 3);
    const Dims& shape = shapes[turn % shapes.size()];
    check(random_pass(dtype, shape, turn), dtype, shape);
    tensors.clear();
  }
}

TEST_P(StreamingGradients, AFlatActivationStopsAnInfiniteGradient) {
  const TensorDesc image = image_of_shape(DType::f16, {1, 4, 1});
  NormPass pass{{}, NormPass::Result::gradient, Activation::relu6};
  pass.operands[x] = pass.operands[dy] = pass.operands[y] = image;
  place(image, {0, 1, 6, -2});
  place(image, Values(4, INFINITY));
  const GuardedTensor& result = place(image);
  run(pass);
  EXPECT_THAT(result.values(), testing::ElementsAre(0, INFINITY, 0, 0));
}

TEST_P(StreamingGradients, LayerNormsOfEveryWidth) {
  for (int turn = 0; const std::int64_t channels : {96, 768, 1024, 7, 1, 200, 1021, 24}) {
    SCOPED_TRACE(channels);
    const DType dtype = streamed_types.at(++turn % 3);
    const std::size_t pixels = channels < 100 ? 2 * 1300 : 2 * 35;
    const TensorDesc image = image_of_shape(dtype, {2, channels, std::int64_t(pixels / 2)});
    const TensorDesc floats = TensorDesc::packed(DType::f32, channels);
    LayerNormGradient gradient{image, image, image, 1e-3};
    if (turn % 4 != 0)
      gradient.scale = TensorDesc::packed(streamed_types.at(turn / 2 % 3), channels);
    const Values xs = place_random(image, dtype == DType::f32 ? 1000 : 3);
    const Values dys = place_random(image);
    const Values scales = gradient.scale ? place_random(*gradient.scale) : Values(channels, 1);
    const std::array results{&place(floats), &place(floats), &place(image)};
    run(gradient);
    const Values dxs = results[2]->values();
    std::array<Values, 2> sums{Values(channels), Values(channels)};
    for (std::size_t pixel = 0; pixel < pixels; ++pixel) {
      const auto place_of = [&](std::int64_t c) {
        return (pixel % 2 * channels + c) * pixels / 2 + pixel / 2;
      };
      const auto mean_of = [&](const auto& term) {
        double total = 0;
        for (std::int64_t c = 0; c < channels; ++c) total += term(c);
        return total / double(channels);
      };
      const double centre = mean_of([&](std::int64_t c) { return xs[place_of(c)]; });
      const double deviation = std::sqrt(
          1e-3 + mean_of([&](std::int64_t c) { return std::pow(xs[place_of(c)] - centre, 2); }));
      const auto normalized = [&](std::int64_t c) {
        return (xs[place_of(c)] - centre) / deviation;
      };
      const auto scaled = [&](std::int64_t c) { return dys[place_of(c)] * scales[c]; };
      const double pull = mean_of([&](std::int64_t c) { return scaled(c) * normalized(c); });
      const double usual = mean_of(scaled);
      for (std::int64_t c = 0; c < channels; ++c) {
        const double expected = (scaled(c) - usual - normalized(c) * pull) / deviation;
        ASSERT_NEAR(dxs[place_of(c)], expected,
                    rounding_of(dtype) * std::abs(expected) + 5e-6 / deviation);
        sums[0][c] += dys[place_of(c)] * normalized(c);
        sums[1][c] += dys[place_of(c)];
      }
    }
    for (std::size_t which = 0; which < 2; ++which)
      EXPECT_THAT(results.at(which)->values(),
                  testing::Pointwise(testing::DoubleNear(2e-4), sums.at(which)));
    tensors.clear();
  }
}

TEST_P(StreamingGradients, TablesAndTermsOfEachKindOfGroup) {
  for (const std::int64_t groups : {0, 1, 4, 66, 132}) {
    SCOPED_TRACE(groups);
    const Dims shape{3, 132, 5, 2};
    const std::size_t width = groups == 0 ? 1 : 132 / groups;
    const std::size_t row = groups == 0 ? 132 : 3 * 132;
    const double count = 10.0 * double(groups == 0 ? 3 : width);
    const auto floats = [](std::size_t size) {
      return TensorDesc::packed(DType::f32, std::int64_t(size));
    };
    NormTable table{shape, groups, 0.5,
                    TensorDesc::packed(DType::bf16, groups == 132 ? Dims{3, 132} : Dims(132))};
    if (groups != 1) table.bias = TensorDesc{DType::f32, 132, -2};
    const Values means = place_random(floats(row / width));
    const Values variances = place_random(floats(row / width), 9);
    const Values weights = place_random(table.weight.value_or(TensorDesc()));
    const Values biases = table.bias ? place_random(*table.bias) : Values{0};
    const GuardedTensor& written = place(floats(NormTable::rows * row));
    run(table);
    const Values sums = place_random(floats(row));
    const Values products = place_random(floats(row));
    addresses.push_back(written.data());
    const std::size_t parameters = groups == 66 ? row : 132;
    const std::array results{&place(floats(parameters)), &place(floats(parameters)),
                             &place(floats(row)), &place(floats(row))};
    run(NormGradientTerms{shape, groups, groups != 66});

    Values rows(NormTable::rows * row);
    std::array wanted{Values(parameters), Values(parameters), Values(row), Values(row)};
    for (std::size_t at = 0; at < row; ++at) {
      const double inverse = 1 / std::sqrt(variances[at / width] + 0.5);
      const double gain = inverse * weights[at % weights.size()];
      const double bias = biases[at % biases.size()];
      for (std::size_t place = at;
           const double value : {means[at / width], gain, bias, bias - means[at / width] * gain,
                                 inverse, variances[at / width] * count / (count - 1)})
        rows[std::exchange(place, place + row)] = value;
      wanted[0][at % parameters] += products[at] * inverse;
      wanted[1][at % parameters] += sums[at];
      for (std::size_t other = at - at % width; other < at - at % width + width; ++other) {
        wanted[2][other] -= gain * products[at] * inverse * inverse / count;
        wanted[3][other] -= gain * sums[at] / count;
      }
    }
    EXPECT_THAT(written.values(), testing::Pointwise(testing::DoubleNear(2e-6), rows));
    for (std::size_t which = 0; which < wanted.size(); ++which)
      EXPECT_THAT(results.at(which)->values(),
                  testing::Pointwise(testing::DoubleNear(1e-6), wanted.at(which)));
  }
}

TEST_P(StreamingGradients, BadInputIsNamed) {
  const TensorDesc image = image_of_shape(DType::bf16, {2, 8, 5});
  const auto with = [&](NormPass::Slot slot, const std::optional<TensorDesc>& desc) {
    NormPass pass;
    pass.operands[x] = pass.operands[y] = image;
    pass.operands[slot] = desc;
    return [this, pass] { engine.plan(pass, GetParam()); };
  };
  EXPECT_THAT(with(y, {}), is_rejected_with("expected x, and y or the sums"));
  EXPECT_THAT(with(dy2, image), is_rejected_with("got dy2, expected it only with dy"));
  EXPECT_THAT(with(dy, TensorDesc::packed(DType::bf16, image.shape)),
              is_rejected_with("one distance between"));
  EXPECT_THAT(with(scale, TensorDesc::packed(DType::bf16, 8)),
              is_rejected_with("expected packed f32 of shape 8 or 2x8"));
  EXPECT_THAT(with(sum, TensorDesc::packed(DType::f32, 8)),
              is_rejected_with("expected both with one shape"));
  const TensorDesc wide = image_of_shape(DType::f32, {1, 1025, 2});
  EXPECT_THAT([&] { engine.plan(LayerNormGradient{wide, wide, wide}, GetParam()); },
              is_rejected_with("x has 1025 channels, expected at most 1024"));
}

INSTANTIATE_TEST_SUITE_P(On, StreamingGradients, OnEachDevice::all(), OnEachDevice::name_of);

}  // namespace
}  // namespace faltung::test
