#include "planner/verify/spot_sums.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "problem/element.hpp"
#include "problem/layout.hpp"

namespace faltung {
namespace {

// A position in the pattern of each of the two factors.
struct Step {
  std::int64_t first = 0;
  std::int64_t second = 0;
};

// The terms along one axis are always evenly spaced, so a long axis needs no list.
struct Progression {
  Step start;
  Step step;
  std::int64_t count = 0;
};

// A sum over all combinations of one term from each axis.
class Sum {
 public:
  // `first_values` stand in for the values of the first tensor's pattern.
  Sum(const TestTensor& first, const std::vector<double>& first_values, const TestTensor& second)
      : first_(first), first_values_(first_values), second_(second) {
    begin_axis();
    axes_.back() = {wrapped(first.origin, second.origin), {}, 1};
  }

  void begin_axis() { axes_.emplace_back(); }

  // One more term on the current axis, given as an index on one axis of each tensor.
  void add(int first_axis, std::int64_t first_index, int second_axis, std::int64_t second_index) {
    Progression& axis = axes_.back();
    if (++axis.count > 2) return;
    const Step at = wrapped(first_index * effective_stride(first_.desc, first_axis),
                            second_index * effective_stride(second_.desc, second_axis));
    if (axis.count == 1) axis.start = at;
    axis.step = wrapped(at.first - axis.start.first, at.second - axis.start.second);
  }

  void evaluate(Spot& spot, bool second_is_one) {
    std::ranges::sort(axes_, {}, &Progression::count);
    second_is_one_ = second_is_one;
    walk(0, {});
    spot.value = static_cast<double>(total_);
    spot.magnitude = squares_;
    spot.total = magnitudes_;
  }

 private:
  static std::int64_t wrap(std::int64_t offset, const TestTensor& tensor) {
    const std::int64_t period = tensor.pattern.period();
    return (offset % period + period) % period;
  }

  Step wrapped(std::int64_t first, std::int64_t second) const {
    return {wrap(first, first_), wrap(second, second_)};
  }

  Step advance(Step at, Step step) const {
    const auto wrap_once = [](std::int64_t sum, std::int64_t period) {
      return sum >= period ? sum - period : sum;
    };
    return {wrap_once(at.first + step.first, first_.pattern.period()),
            wrap_once(at.second + step.second, second_.pattern.period())};
  }

  void walk(std::size_t axis, Step at) {
    const auto [start, step, count] = axes_[axis];
    at = advance(at, start);
    if (axis + 1 < axes_.size()) {
      for (std::int64_t done = 0; done < count; ++done, at = advance(at, step)) walk(axis + 1, at);
      return;
    }
    double total = 0;
    double squares = 0;
    double magnitudes = 0;
    for (std::int64_t done = 0; done < count; ++done, at = advance(at, step)) {
      const auto [first, second] = at;
      const double term =
          first_values_[first] * (second_is_one_ ? 1 : second_.pattern.values()[second]);
      total += term;
      squares += term * term;
      magnitudes += std::abs(term);
      // One long chain would be too coarse to judge a result in f64.
      if (done % 256 == 255) total_ += std::exchange(total, 0);
    }
    total_ += total;
    squares_ += squares;
    magnitudes_ += magnitudes;
  }

  const TestTensor& first_;
  const std::vector<double>& first_values_;
  const TestTensor& second_;
  std::vector<Progression> axes_;
  bool second_is_one_ = false;
  long double total_ = 0;
  double squares_ = 0;
  double magnitudes_ = 0;
};

double after_input_activation(const Problem& problem, double value) {
  const Prologue& prologue = problem.options().prologue;
  return visit_element(problem.dtype(), [&]<class Element>(Element) -> double {
    return narrow_to<Element>(activated(prologue.activation, prologue.slope, value));
  });
}

// The same for an image whose elements are not evenly spaced in one pattern. It lists each axis.
class GatheredSum {
 public:
  GatheredSum(const TestTensors& test_tensors, const TestTensor& second)
      : test_tensors_(test_tensors),
        problem_(test_tensors.problem()),
        second_(second),
        is_affine_(block_parts(problem_).input_affine),
        in_image_(problem_.y().shape),
        in_second_(in_image_) {}

  void begin_axis() { axes_.emplace_back(); }

  void add(int image_axis, std::int64_t image_index, int second_axis, std::int64_t second_index) {
    axes_.back().push_back({image_axis, second_axis, image_index, second_index});
  }

  void evaluate(Spot& spot, std::size_t axis = 0) {
    if (axis == axes_.size()) {
      const double term = image_at(in_image_) * value_at(second_, in_second_);
      spot.value = static_cast<double>(total_ += term);
      spot.magnitude += term * term;
      spot.total += std::abs(term);
      return;
    }
    for (const Term& term : axes_[axis]) {
      in_image_[term.image_axis] = term.image_index;
      in_second_[term.second_axis] = term.second_index;
      evaluate(spot, axis + 1);
    }
  }

 private:
  struct Term {
    int image_axis;
    int second_axis;
    std::int64_t image_index;
    std::int64_t second_index;
  };

  double image_at(const Dims& at) const {
    const Prologue& prologue = problem_.options().prologue;
    Dims source = at;
    for (int axis = 2; axis < at.size() && prologue.upsample != Dims(1); ++axis)
      source[axis] /= prologue.upsample[axis - 2];
    const TestTensor* tensor = &test_tensors_.operand(image_of(problem_.pass()));
    const int joined = prologue.join == JoinAxis::channels ? 1 : 2;
    if (source[joined] >= tensor->desc.shape[joined]) {
      source[joined] -= tensor->desc.shape[joined];
      tensor = &test_tensors_.operand(Operand::x2);
    }
    double value = value_at(*tensor, source);
    if (is_affine_) {
      value = value * coefficient_at(test_tensors_, Operand::input_scale, at, 1) +
              coefficient_at(test_tensors_, Operand::input_shift, at, 0);
    }
    const bool is_kept = !is_affine_ && prologue.activation == Activation::none;
    return is_kept ? value : after_input_activation(problem_, value);
  }

  const TestTensors& test_tensors_;
  const Problem& problem_;
  const TestTensor& second_;
  bool is_affine_;
  std::vector<std::vector<Term>> axes_;
  Dims in_image_;
  Dims in_second_;
  long double total_ = 0;
};

// The terms of one output along a spatial axis. x index = y index * stride + tap offset.
void add_spatial_terms(auto& sum, const Problem& problem, int axis, std::int64_t at) {
  const Options& options = problem.options();
  const std::int64_t inputs = problem.image_shape()[axis];
  const std::int64_t outputs = problem.y().shape[axis];
  const std::int64_t taps = problem.w().shape[axis];
  const std::int64_t stride = options.stride[axis - 2];
  const PaddingMode mode = options.prologue.padding_mode;
  const auto offset_of = [&](std::int64_t tap) {
    return (options.flip ? taps - 1 - tap : tap) * options.dilation[axis - 2] -
           options.padding.before[axis - 2];
  };
  sum.begin_axis();
  if (problem.pass() == Pass::backward_filter) {
    for (std::int64_t output = 0; output < outputs; ++output) {
      const std::int64_t input = position_in_image(mode, output * stride + offset_of(at), inputs);
      if (input >= 0) sum.add(axis, input, axis, output);
    }
    return;
  }
  for (std::int64_t tap = 0; tap < taps; ++tap) {
    if (problem.pass() == Pass::forward) {
      const std::int64_t input = position_in_image(mode, at * stride + offset_of(tap), inputs);
      if (input >= 0) sum.add(axis, input, axis, tap);
    } else if (const std::int64_t scaled = at - offset_of(tap);
               scaled >= 0 && scaled % stride == 0 && scaled / stride < outputs) {
      sum.add(axis, scaled / stride, axis, tap);
    }
  }
}

void add_terms(auto& sum, const Problem& problem, const Dims& at) {
  const Pass pass = problem.pass();
  const std::int64_t group_in = problem.w().shape[1];
  const std::int64_t group_out = problem.w().shape[0] / problem.options().groups;
  sum.begin_axis();
  if (pass == Pass::forward) {
    sum.add(0, at[0], 0, at[1]);
    sum.begin_axis();
    for (std::int64_t c = 0; c < group_in; ++c) sum.add(1, at[1] / group_out * group_in + c, 1, c);
  } else if (pass == Pass::backward_data) {
    sum.add(0, at[0], 1, at[1] % group_in);
    sum.begin_axis();
    const std::int64_t first = at[1] / group_in * group_out;
    for (std::int64_t k = first; k < first + group_out; ++k) sum.add(1, k, 0, k);
  } else {
    sum.add(1, at[0] / group_out * group_in + at[1], 1, at[0]);
    sum.begin_axis();
    for (std::int64_t n = 0; n < problem.x().shape[0]; ++n) sum.add(0, n, 0, n);
  }
  for (int axis = 2; axis < at.size(); ++axis) add_spatial_terms(sum, problem, axis, at[axis]);
}

}  // namespace

double value_at(const TestTensor& tensor, const Dims& index) {
  return tensor.pattern.values()[tensor.offset_of(index) % tensor.pattern.period()];
}

double activated(Activation activation, double slope, double value) {
  const auto logistic = [](double of) { return 1 / (1 + std::exp(-of)); };
  const double ramp = std::clamp(value + 3, 0.0, 6.0) / 6;
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return std::max(value, 0.0);
    case Activation::gelu:
      return value * std::erfc(-value / std::numbers::sqrt2) / 2;
    case Activation::silu:
      return value * logistic(value);
    case Activation::leaky_relu:
      return value < 0 ? slope * value : value;
    case Activation::relu6:
      return std::clamp(value, 0.0, 6.0);
    case Activation::hardswish:
      return value * ramp;
    case Activation::gelu_tanh:
      return value *
             logistic(std::sqrt(8 / std::numbers::pi) * (value + 0.044715 * std::pow(value, 3)));
    case Activation::sigmoid:
      return logistic(value);
    case Activation::hardsigmoid:
      return ramp;
  }
  return value;
}

double coefficient_at(const TestTensors& test_tensors, Operand operand, const Dims& at,
                      double fallback) {
  if (!reads(test_tensors.problem(), operand)) return fallback;
  const TestTensor& tensor = test_tensors.operand(operand);
  return value_at(tensor, tensor.desc.shape.size() == 1 ? Dims(at[1]) : Dims{at[0], at[1]});
}

std::int64_t position_in_image(PaddingMode mode, std::int64_t at, std::int64_t size) {
  switch (mode) {
    case PaddingMode::zeros:
      break;
    case PaddingMode::reflect:
      return size - 1 - std::abs(size - 1 - std::abs(at));
    case PaddingMode::replicate:
      return std::clamp<std::int64_t>(at, 0, size - 1);
    case PaddingMode::circular:
      return (at + size) % size;
  }
  return at >= 0 && at < size ? at : -1;
}

SpotSums::SpotSums(const TestTensors& test_tensors)
    : test_tensors_(test_tensors),
      image_(test_tensors.operand(image_of(test_tensors.problem().pass())).pattern.values()) {
  if (!block_parts(test_tensors.problem()).input_activation) return;
  for (double& value : image_) value = after_input_activation(test_tensors.problem(), value);
}

void SpotSums::convolve(Spot& spot) const {
  const Problem& problem = test_tensors_.problem();
  const TestTensor& second =
      test_tensors_.operand(problem.pass() == Pass::backward_filter ? Operand::y : Operand::w);
  if (block_parts(problem).reshapes_image()) {
    GatheredSum sum(test_tensors_, second);
    add_terms(sum, problem, spot.index);
    sum.evaluate(spot);
  } else {
    Sum sum(test_tensors_.operand(image_of(problem.pass())), image_, second);
    add_terms(sum, problem, spot.index);
    sum.evaluate(spot, false);
  }
}

void SpotSums::sum_channel(Spot& spot) const {
  const TestTensor& dy = test_tensors_.operand(Operand::y);
  Sum sum(dy, dy.pattern.values(), dy);
  for (int axis = 0; axis < dy.desc.shape.size(); ++axis) {
    sum.begin_axis();
    const std::int64_t first = axis == 1 ? spot.index[0] : 0;
    const std::int64_t end = axis == 1 ? first + 1 : dy.desc.shape[axis];
    for (std::int64_t index = first; index < end; ++index) sum.add(axis, index, axis, index);
  }
  sum.evaluate(spot, true);
}

}  // namespace faltung
