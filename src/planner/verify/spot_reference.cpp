#include "planner/verify/spot_reference.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>
#include <utility>

#include "problem/element.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"
#include "runtime/background.hpp"
#include "runtime/parallel.hpp"

namespace faltung {
namespace {

constexpr std::int64_t most_spots = 1 << 16;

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

// The terms of one output along a spatial axis. x index = y index * stride + tap offset.
void add_spatial_terms(Sum& sum, const Problem& problem, int axis, std::int64_t at) {
  const Options& options = problem.options();
  const std::int64_t inputs = problem.x().shape[axis];
  const std::int64_t outputs = problem.y().shape[axis];
  const std::int64_t taps = problem.w().shape[axis];
  const std::int64_t stride = options.stride[axis - 2];
  const auto offset_of = [&](std::int64_t tap) {
    return (options.flip ? taps - 1 - tap : tap) * options.dilation[axis - 2] -
           options.padding.before[axis - 2];
  };
  sum.begin_axis();
  if (problem.pass() == Pass::backward_filter) {
    for (std::int64_t output = 0; output < outputs; ++output) {
      const std::int64_t input = output * stride + offset_of(at);
      if (input >= 0 && input < inputs) sum.add(axis, input, axis, output);
    }
    return;
  }
  for (std::int64_t tap = 0; tap < taps; ++tap) {
    if (problem.pass() == Pass::forward) {
      const std::int64_t input = at * stride + offset_of(tap);
      if (input >= 0 && input < inputs) sum.add(axis, input, axis, tap);
    } else if (const std::int64_t scaled = at - offset_of(tap);
               scaled >= 0 && scaled % stride == 0 && scaled / stride < outputs) {
      sum.add(axis, scaled / stride, axis, tap);
    }
  }
}

void convolve(const TestTensors& test_tensors, const std::vector<double>& image, Spot& spot) {
  const Problem& problem = test_tensors.problem();
  const Pass pass = problem.pass();
  const Dims& at = spot.index;
  const std::int64_t group_in = problem.w().shape[1];
  const std::int64_t group_out = problem.w().shape[0] / problem.options().groups;
  Sum sum(test_tensors.operand(image_of(pass)), image,
          test_tensors.operand(pass == Pass::backward_filter ? Operand::y : Operand::w));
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
  sum.evaluate(spot, false);
}

void sum_channel(const TestTensors& test_tensors, Spot& spot) {
  const TestTensor& dy = test_tensors.operand(Operand::y);
  Sum sum(dy, dy.pattern.values(), dy);
  for (int axis = 0; axis < dy.desc.shape.size(); ++axis) {
    sum.begin_axis();
    const std::int64_t first = axis == 1 ? spot.index[0] : 0;
    const std::int64_t end = axis == 1 ? first + 1 : dy.desc.shape[axis];
    for (std::int64_t index = first; index < end; ++index) sum.add(axis, index, axis, index);
  }
  sum.evaluate(spot, true);
}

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

// The values of the image's pattern after the prologue.
std::vector<double> image_values(const TestTensors& test_tensors) {
  const Problem& problem = test_tensors.problem();
  const TestTensor& image = test_tensors.operand(image_of(problem.pass()));
  std::vector<double> values = image.pattern.values();
  if (!has_prologue(problem)) return values;
  const Prologue& prologue = problem.options().prologue;
  visit_element(image.desc.dtype, [&]<class Element>(Element) {
    for (double& value : values)
      value = narrow_to<Element>(activated(prologue.activation, prologue.slope, value));
  });
  return values;
}

void compute(const TestTensors& test_tensors, Operand written, const std::vector<double>& image,
             Spot& spot) {
  const Problem& problem = test_tensors.problem();
  const Options& options = problem.options();
  // An empty tensor may have other axes that are far too long to list.
  if (written == Operand::bias) {
    if (problem.y().element_count() > 0) sum_channel(test_tensors, spot);
  } else if (!is_empty(problem)) {
    convolve(test_tensors, image, spot);
  }
  const double old =
      options.beta == 0 ? 0 : options.beta * value_at(test_tensors.operand(written), spot.index);
  const double bias = reads(problem, Operand::bias)
                          ? value_at(test_tensors.operand(Operand::bias), spot.index[1])
                          : 0;
  spot.value =
      activated(options.activation, options.slope, options.alpha * spot.value + old + bias);
  // A sigmoid is rounded near a half, however small the terms are.
  const double added = std::abs(bias) + activated(options.activation, options.slope, 0);
  spot.magnitude = std::hypot(options.alpha * std::sqrt(spot.magnitude), old, added);
  spot.total = std::abs(options.alpha) * spot.total + std::abs(old) + added;
}

std::vector<Spot> choose_spots(const TensorDesc& output, std::int64_t count, std::uint64_t seed) {
  const Dims& shape = output.shape;
  const bool all = count >= output.element_count();
  std::vector<Spot> spots(std::min(count, output.element_count()), Spot{shape});
  std::mt19937_64 generator(seed);
  for (std::int64_t number = 0; number < std::ssize(spots); ++number) {
    const bool is_corner = number < std::int64_t{1} << shape.size();
    std::int64_t rest = number;
    for (int axis = shape.size() - 1; axis >= 0; --axis) {
      const std::int64_t last = shape[axis] - 1;
      std::int64_t& index = spots[number].index[axis];
      if (all || is_corner) {
        const std::int64_t choices = all ? shape[axis] : 2;
        index = rest % choices * (all ? 1 : last);
        rest /= choices;
      } else {
        const std::uint64_t kind = generator() % 8;
        const auto anywhere = static_cast<std::int64_t>(generator() % shape[axis]);
        index = kind < 2 ? anywhere % 3 : anywhere;
        if (kind == 1) index = last - index;
      }
    }
  }
  return spots;
}

}  // namespace

std::vector<Spot> reference_spots(const TestTensors& test_tensors, Operand written,
                                  double multiply_adds, std::int64_t least, std::uint64_t seed) {
  const Problem& problem = test_tensors.problem();
  auto& known = test_tensors.references().spots;
  const std::string key =
      fmt::format("{}; {} {}; {} {} {} {}", to_string(problem), test_tensors.filling(),
                  test_tensors.seed(), int(written), multiply_adds, least, seed);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  const TensorDesc& output = test_tensors.operand(written).desc;
  const auto elements = static_cast<double>(output.element_count());
  // Setting up one sum costs about as much as this many of its terms.
  constexpr double overhead = 500;
  const double terms =
      written == Operand::bias ? double(problem.y().element_count()) : problem.flops() / 2;
  const double cost = terms / std::max(elements, 1.0) + overhead;
  const auto affordable = static_cast<std::int64_t>(multiply_adds / cost);
  std::vector<Spot> spots = choose_spots(output, std::clamp(affordable, least, most_spots), seed);
  const std::vector<double> image = image_values(test_tensors);
  for_each_in_parallel(spots.size(), [&](std::size_t index) {
    stop_background_if_asked();
    compute(test_tensors, written, image, spots[index]);
  });
  return known[key] = std::move(spots);
}

}  // namespace faltung
