#include "support/reference.hpp"

#include <cmath>
#include <numbers>
#include <utility>

namespace faltung::test {
namespace {

// Flat spatial indices of one input, one tap and one output that meet.
struct Meeting {
  std::int64_t input = 0;
  std::int64_t tap = 0;
  std::int64_t output = 0;
};

std::vector<Meeting> meetings_of(const Problem& problem) {
  const Options& options = problem.options();
  std::vector<Meeting> meetings(1);
  for (int axis = 0; axis < options.stride.size(); ++axis) {
    const std::int64_t inputs = problem.x().shape[axis + 2];
    const std::int64_t taps = problem.w().shape[axis + 2];
    const std::int64_t outputs = problem.y().shape[axis + 2];
    std::vector<Meeting> longer;
    for (const Meeting& so_far : meetings) {
      for (std::int64_t output = 0; output < outputs; ++output) {
        for (std::int64_t tap = 0; tap < taps; ++tap) {
          const std::int64_t input = output * options.stride[axis] + tap * options.dilation[axis] -
                                     options.padding.before[axis];
          if (input < 0 || input >= inputs) continue;
          longer.push_back({so_far.input * inputs + input,
                            so_far.tap * taps + (options.flip ? taps - 1 - tap : tap),
                            so_far.output * outputs + output});
        }
      }
    }
    meetings = std::move(longer);
  }
  return meetings;
}

std::int64_t volume(const TensorDesc& desc) {
  std::int64_t volume = 1;
  for (int axis = 2; axis < desc.shape.size(); ++axis) volume *= desc.shape[axis];
  return volume;
}

// Until the end, `sums.sums` gathers what the additions have rounded away.
void add(Expectation& sums, std::int64_t index, double term) {
  const double before = std::exchange(sums.values[index], sums.values[index] + term);
  if (std::isfinite(sums.values[index])) sums.sums[index] += term - (sums.values[index] - before);
  sums.magnitudes[index] += term * term;
  sums.product_totals[index] += std::abs(term);
}

void add_products(const Problem& problem, const OperandValues& in, Expectation& sums) {
  const std::vector<Meeting> meetings = meetings_of(problem);
  const std::int64_t channels = problem.x().shape[1];
  const std::int64_t filters = problem.w().shape[0];
  const std::int64_t depth = problem.w().shape[1];
  for (std::int64_t n = 0; n < problem.x().shape[0]; ++n) {
    for (std::int64_t k = 0; k < filters; ++k) {
      const std::int64_t group = k / (filters / problem.options().groups);
      for (std::int64_t c = 0; c < depth; ++c) {
        const std::int64_t x = (n * channels + group * depth + c) * volume(problem.x());
        const std::int64_t w = (k * depth + c) * volume(problem.w());
        const std::int64_t y = (n * filters + k) * volume(problem.y());
        for (const auto& [input, tap, output] : meetings) {
          if (problem.pass() == Pass::forward) {
            add(sums, y + output, in.x[x + input] * in.w[w + tap]);
          } else if (problem.pass() == Pass::backward_data) {
            add(sums, x + input, in.y[y + output] * in.w[w + tap]);
          } else {
            add(sums, w + tap, in.x[x + input] * in.y[y + output]);
          }
        }
      }
    }
  }
}

}  // namespace

double gradient_through(Activation activation, double slope, double dy, double z) {
  const double logistic = 1 / (1 + std::exp(-z));
  const double root = std::sqrt(2 / std::numbers::pi);
  const double tanh = std::tanh(root * (z + 0.044715 * z * z * z));
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return z > 0 ? dy : 0;
    case Activation::gelu:
      return dy * (std::erfc(-z / std::numbers::sqrt2) + z * root * std::exp(-z * z / 2)) / 2;
    case Activation::silu:
      return dy * logistic * (1 + z * (1 - logistic));
    case Activation::leaky_relu:
      return z > 0 ? dy : dy * slope;
    case Activation::relu6:
      return z > 0 && z < 6 ? dy : 0;
    case Activation::hardswish:
      return z <= -3 ? 0 : dy * (z < 3 ? z / 3 + 0.5 : 1);
    case Activation::gelu_tanh:
      return dy * (1 + tanh + z * (1 - tanh * tanh) * root * (1 + 3 * 0.044715 * z * z)) / 2;
    case Activation::sigmoid:
      return dy * logistic * (1 - logistic);
    case Activation::hardsigmoid:
      return std::abs(z) < 3 ? dy / 6 : 0;
  }
  return dy;
}

double activated(Activation activation, double slope, double value) {
  if (std::isnan(value)) return value;
  switch (activation) {
    case Activation::relu:
      return value < 0 ? 0 : value;
    case Activation::gelu:
      return 0.5 * value * (1 + std::erf(value / std::numbers::sqrt2));
    case Activation::silu:
      return 0.5 * value * (1 + std::tanh(value / 2));
    case Activation::leaky_relu:
      return value * (value < 0 ? slope : 1);
    case Activation::relu6:
      return std::fmin(std::fmax(value, 0), 6);
    case Activation::hardswish:
      return value * activated(Activation::hardsigmoid, slope, value);
    case Activation::gelu_tanh:
      return 0.5 * value *
             (1 +
              std::tanh(std::sqrt(2 / std::numbers::pi) * value * (1 + 0.044715 * value * value)));
    case Activation::sigmoid:
      return 0.5 * (1 + std::tanh(value / 2));
    case Activation::hardsigmoid:
      return std::fmin(std::fmax(value / 6 + 0.5, 0), 1);
    default:
      return value;
  }
}

Expectation reference(const Problem& problem, const OperandValues& operands) {
  const TensorDesc& output = problem.output();
  const Options& options = problem.options();
  const Values zeros(output.element_count());
  Expectation result{zeros, zeros, zeros, zeros, zeros};
  const bool sums_bias = problem.pass() == Pass::backward_bias;
  if (sums_bias) {
    for (std::int64_t at = 0; at < std::ssize(operands.y); ++at) {
      add(result, at / volume(problem.y()) % output.shape[0], operands.y[at]);
    }
  } else {
    OperandValues factors = operands;
    if (const Activation activation = options.prologue.activation; activation != Activation::none) {
      for (double& value : problem.pass() == Pass::backward_data ? factors.y : factors.x)
        value = round_to(problem.dtype(), activated(activation, options.prologue.slope, value));
    }
    add_products(problem, factors, result);
  }
  const std::array olds{&operands.y, &operands.x, &operands.w, &operands.bias};
  const Values& old = *olds[static_cast<std::size_t>(problem.pass())];
  for (std::int64_t at = 0; at < std::ssize(result.values); ++at) {
    const double kept = options.beta == 0 ? 0 : options.beta * old[at];
    const double bias =
        problem.bias() && !sums_bias ? operands.bias[at / volume(output) % output.shape[1]] : 0;
    result.sums[at] = options.alpha * (result.values[at] + result.sums[at]) + kept + bias;
    result.values[at] = activated(options.activation, options.slope, result.sums[at]);
    // No type holds a value near a half to within a bound on terms that are far smaller.
    const double added = std::abs(bias) + activated(options.activation, options.slope, 0);
    result.totals[at] =
        std::abs(options.alpha) * result.product_totals[at] + std::abs(kept) + added;
    result.magnitudes[at] =
        std::hypot(options.alpha * std::sqrt(result.magnitudes[at]), kept, added);
  }
  return result;
}

}  // namespace faltung::test
