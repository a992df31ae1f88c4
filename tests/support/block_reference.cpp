#include "support/block_reference.hpp"

#include <cmath>
#include <numeric>

#include "problem/operands.hpp"

namespace faltung::test {
namespace {

struct Array {
  std::int64_t count_after(int axis) const {
    return std::accumulate(shape.begin() + axis + 1, shape.end(), std::int64_t{1},
                           std::multiplies());
  }

  /// With those positions along an axis.
  Array taken(int axis, const std::vector<std::int64_t>& positions) const {
    Array result{shape, {}};
    result.shape[axis] = std::ssize(positions);
    const std::int64_t inner = count_after(axis);
    for (std::int64_t first = 0; first < std::ssize(values); first += shape[axis] * inner) {
      for (const std::int64_t position : positions)
        std::copy_n(&values[first + position * inner], inner, std::back_inserter(result.values));
    }
    return result;
  }

  Dims shape;
  Values values;
};

Array joined(const Array& first, const Array& second, int axis) {
  Array result{first.shape, {}};
  result.shape[axis] += second.shape[axis];
  const std::int64_t first_run = first.count_after(axis - 1);
  const std::int64_t second_run = second.count_after(axis - 1);
  for (std::int64_t run = 0; run * first_run < std::ssize(first.values); ++run) {
    std::copy_n(&first.values[run * first_run], first_run, std::back_inserter(result.values));
    std::copy_n(&second.values[run * second_run], second_run, std::back_inserter(result.values));
  }
  return result;
}

std::vector<std::int64_t> positions_along(const Options& options, int axis, std::int64_t size) {
  const Prologue& prologue = options.prologue;
  const std::int64_t repeats = prologue.upsample[prologue.upsample.size() == 1 ? 0 : axis];
  std::vector<std::int64_t> image(size * repeats);
  for (std::int64_t at = 0; at < std::ssize(image); ++at) image[at] = at / repeats;
  if (prologue.padding_mode == PaddingMode::zeros) return image;
  const auto outside = [&](std::int64_t distance, const auto& near, const auto& far) {
    if (prologue.padding_mode == PaddingMode::replicate) return near[0];
    return prologue.padding_mode == PaddingMode::reflect ? near[distance] : far[distance - 1];
  };
  std::vector<std::int64_t> padded = image;
  for (std::int64_t distance = 1; distance <= options.padding.before[axis]; ++distance)
    padded.insert(padded.begin(), outside(distance, image.begin(), image.rbegin()));
  for (std::int64_t distance = 1; distance <= options.padding.after[axis]; ++distance)
    padded.push_back(outside(distance, image.rbegin(), image.begin()));
  return padded;
}

// `row` counts the channels of all samples.
double coefficient(const BlockValues& operands, Operand operand, std::int64_t row,
                   double fallback) {
  const auto found = operands.find(operand);
  return found == operands.end() ? fallback : found->second[row % found->second.size()];
}

// With `gives_sizes`, each element is the size of what was added up for it, plus its own.
Array image_for(const Problem& problem, const BlockValues& operands, bool gives_sizes) {
  const Options& options = problem.options();
  const Operand given = image_of(problem.pass());
  Array image{find_operand(problem, given)->shape, operands.at(given)};
  if (const TensorDesc* x2 = find_operand(problem, Operand::x2)) {
    image = joined(image, {x2->shape, operands.at(Operand::x2)},
                   options.prologue.join == JoinAxis::channels ? 1 : 2);
  }
  for (std::int64_t at = 0; double& value : image.values) {
    const std::int64_t row = at++ / image.count_after(1);
    const double product = value * coefficient(operands, Operand::input_scale, row, 1);
    const double shift = coefficient(operands, Operand::input_shift, row, 0);
    value = round_to(problem.dtype(), activated(options.prologue.activation, options.prologue.slope,
                                                product + shift));
    if (gives_sizes) value = std::max(std::abs(value), std::abs(product) + std::abs(shift));
  }
  for (int axis = 2; axis < image.shape.size() && given == Operand::x; ++axis)
    image = image.taken(axis, positions_along(options, axis - 2, image.shape[axis]));
  return image;
}

Expectation convolved(const Problem& problem, const BlockValues& operands, const Array& image) {
  const Options& given = problem.options();
  const Options options{given.stride,
                        given.prologue.padding_mode == PaddingMode::zeros ? given.padding : 0,
                        given.dilation, given.groups, given.flip};
  Operands plain{problem.x(), problem.w(), problem.y()};
  set_operand(plain, image_of(problem.pass()), TensorDesc::packed(problem.dtype(), image.shape));
  OperandValues values{
      operands.at(Operand::x), operands.at(Operand::w), operands.at(Operand::y), {}};
  (problem.pass() == Pass::backward_data ? values.y : values.x) = image.values;
  return reference({problem.pass(), plain, options}, values);
}

// An error in any channel reaches the others through the mean and the divisor.
void normalize(const Problem& problem, const BlockValues& operands, std::int64_t first,
               std::int64_t step, Expectation& out) {
  const PixelNorm& norm = problem.options().norm;
  const std::int64_t channels = problem.output().shape[1];
  const auto mean_of = [&](const Values& values, double center, double power) {
    double sum = 0;
    for (std::int64_t channel = 0; channel < channels; ++channel)
      sum += std::pow(values[first + channel * step] - center, power);
    return sum / double(channels);
  };
  const double mean = norm.kind == NormKind::layer ? mean_of(out.values, 0, 1) : 0;
  const double square = mean_of(out.values, mean, 2);
  const double divisor = norm.kind == NormKind::l2
                             ? std::max(std::sqrt(square * double(channels)), norm.epsilon)
                             : std::sqrt(square + norm.epsilon);
  const double total = std::sqrt(mean_of(out.totals, 0, 2));
  const double magnitude = std::sqrt(mean_of(out.magnitudes, 0, 2));
  for (std::int64_t channel = 0, at = first; channel < channels; ++channel, at += step) {
    const double gain =
        norm.factor * coefficient(operands, Operand::norm_scale, channel, 1) / divisor;
    const double shift = coefficient(operands, Operand::norm_shift, channel, 0);
    const double deviations = square == 0 ? 0 : std::abs(out.values[at] - mean) / std::sqrt(square);
    out.values[at] = (out.values[at] - mean) * gain + shift;
    out.totals[at] = std::abs(gain) * (out.totals[at] + total * (1 + deviations)) + std::abs(shift);
    out.magnitudes[at] = std::hypot(gain * std::max(out.magnitudes[at], magnitude), shift);
  }
}

Expectation differentiated(const Problem& problem, const BlockValues& operands, Expectation out) {
  const std::int64_t pixels = Array{problem.output().shape, {}}.count_after(1);
  for (std::int64_t at = 0; at < std::ssize(out.values); ++at) {
    const auto of_row = [&](Operand operand, double fallback) {
      return coefficient(operands, operand, at / pixels, fallback);
    };
    const double z = (operands.at(Operand::saved)[at] - of_row(Operand::saved_mean, 0)) *
                         of_row(Operand::saved_scale, 1) +
                     of_row(Operand::saved_shift, 0);
    out.values[at] =
        gradient_through(problem.options().activation, problem.options().slope, out.values[at],
                         coefficient(operands, Operand::preactivation, at, z));
    // A flat activation also stops a NaN.
    if (out.values[at] == 0 && std::isnan(out.totals[at])) out.totals[at] = out.magnitudes[at] = 0;
  }
  return out;
}

}  // namespace

std::array<Values, 4> gradient_sums_of(const Problem& problem, const BlockValues& operands,
                                       const Values& output) {
  const std::int64_t count = find_operand(problem, Operand::sum)->element_count();
  const std::int64_t pixels = Array{problem.output().shape, {}}.count_after(1);
  std::array<Values, 4> sums;
  sums.fill(Values(count));
  for (std::int64_t at = 0; at < std::ssize(output); ++at) {
    const double distance = operands.at(Operand::saved)[at] -
                            coefficient(operands, Operand::saved_mean, at / pixels, 0);
    for (int which = 0; const double term : {output[at], output[at] * distance}) {
      sums.at(which + 2)[at / pixels % count] += std::abs(term);
      sums.at(which++)[at / pixels % count] += term;
    }
  }
  return sums;
}

Expectation block_reference(const Problem& problem, const BlockValues& operands) {
  const Options& options = problem.options();
  Expectation out = convolved(problem, operands, image_for(problem, operands, false));
  if (block_parts(problem).input_affine)
    out.totals = convolved(problem, operands, image_for(problem, operands, true)).totals;
  const Array output{problem.output().shape, {}};
  const std::int64_t pixels = output.count_after(1);
  for (std::int64_t at = 0; at < std::ssize(out.values); ++at) {
    const double scale = options.alpha * coefficient(operands, Operand::scale, at / pixels, 1);
    out.values[at] *= scale;
    out.totals[at] *= std::abs(scale);
    out.magnitudes[at] *= std::abs(scale);
    for (const double term :
         {options.beta * operands.at(output_of(problem.pass()))[at],
          options.gamma * coefficient(operands, Operand::addend, at, 0),
          reads(problem, Operand::bias) ? coefficient(operands, Operand::bias, at / pixels, 0)
                                        : 0}) {
      out.values[at] += term;
      out.totals[at] += std::abs(term);
      out.magnitudes[at] = std::hypot(out.magnitudes[at], term);
    }
  }
  for (std::int64_t at = 0; at < std::ssize(out.values) && block_parts(problem).norm; ++at) {
    if (at / pixels % output.shape[1] == 0) normalize(problem, operands, at, pixels, out);
  }
  if (has(problem, Operand::saved)) return differentiated(problem, operands, std::move(out));
  const double at_zero = activated(options.activation, options.slope, 0);
  for (std::size_t at = 0; at < out.values.size(); ++at) {
    out.values[at] = activated(options.activation, options.slope, out.values[at]);
    out.totals[at] += at_zero;
    out.magnitudes[at] = std::hypot(out.magnitudes[at], at_zero);
  }
  return out;
}

std::pair<Values, Values> statistics_of(const Problem& problem, const Values& output) {
  const TensorDesc& desc = *find_operand(problem, Operand::mean);
  const std::size_t count = desc.element_count();
  Values means(count);
  Values variances(count);
  if (count == 0) return {};
  const double terms = double(output.size()) / double(count);
  const std::size_t run = desc.shape.size() == 2 ? output.size() / count
                                                 : Array{problem.output().shape, {}}.count_after(1);
  for (std::size_t at = 0; at < output.size(); ++at) means[at / run % count] += output[at] / terms;
  for (std::size_t at = 0; at < output.size(); ++at)
    variances[at / run % count] += std::pow(output[at] - means[at / run % count], 2) / terms;
  return {means, variances};
}

}  // namespace faltung::test
