#include "planner/verify/window_probe.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "planner/verify/results.hpp"
#include "planner/verify/spot_sums.hpp"
#include "problem/accuracy.hpp"
#include "problem/element.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"
#include "problem/overlap.hpp"

namespace faltung {
namespace {

constexpr int most_places = 8;
// A sum that is rounded twice is off in one output of five or so.
constexpr std::int64_t least_probe_spots = 48;
constexpr double probe_multiply_adds = 0x1p19;

Results results_of_run(const TestTensors& test_tensors, const Executable& plan, void* workspace) {
  test_tensors.run_afresh(plan, workspace);
  return {test_tensors.backend(), test_tensors.output()};
}

std::vector<Spot> probed_spots(const TestTensors& test_tensors) {
  return reference_spots(test_tensors, output_of(test_tensors.problem().pass()),
                         probe_multiply_adds, least_probe_spots, test_tensors.seed());
}

// The indices on each axis of the output. Every combination of them is one output.
using Outputs = std::vector<std::vector<std::int64_t>>;

// Along one axis, the positions of the image and of its padding that element `at` gives a value.
std::vector<std::int64_t> copies_along(const Problem& problem, int axis, std::int64_t at) {
  const Options& options = problem.options();
  const Prologue& prologue = options.prologue;
  const std::int64_t repeats = prologue.upsample == Dims(1) ? 1 : prologue.upsample[axis - 2];
  std::vector<std::int64_t> copies(repeats);
  std::iota(copies.begin(), copies.end(), at * repeats);
  if (prologue.padding_mode == PaddingMode::zeros) return copies;
  const std::int64_t size = problem.image_shape()[axis];
  for (std::int64_t position = -options.padding.before[axis - 2];
       position < size + options.padding.after[axis - 2]; ++position) {
    if (position == 0) position = size;
    if (position < size + options.padding.after[axis - 2] &&
        position_in_image(prologue.padding_mode, position, size) / repeats == at) {
      copies.push_back(position);
    }
  }
  return copies;
}

// Adds the outputs along one axis that have position `at` of the image among their terms.
void add_reached(const Problem& problem, int axis, std::int64_t at,
                 std::vector<std::int64_t>& reached) {
  const Options& options = problem.options();
  const std::int64_t taps = problem.w().shape[axis];
  const std::int64_t stride = options.stride[axis - 2];
  for (std::int64_t tap = 0; tap < taps; ++tap) {
    const std::int64_t shift = (options.flip ? taps - 1 - tap : tap) * options.dilation[axis - 2] -
                               options.padding.before[axis - 2];
    if (problem.pass() == Pass::backward_data) {
      const std::int64_t input = at * stride + shift;
      if (input >= 0 && input < problem.x().shape[axis]) reached.push_back(input);
    } else if (const std::int64_t scaled = at - shift;
               scaled >= 0 && scaled % stride == 0 && scaled / stride < problem.y().shape[axis]) {
      reached.push_back(problem.pass() == Pass::forward ? scaled / stride : tap);
    }
  }
}

Outputs reached_by(const Problem& problem, const Dims& at) {
  const bool from_dy = problem.pass() == Pass::backward_data;
  const std::int64_t group_in = problem.w().shape[1];
  const std::int64_t group_out = problem.w().shape[0] / problem.options().groups;
  std::vector<std::int64_t> channels(from_dy ? group_in : group_out);
  std::iota(channels.begin(), channels.end(),
            at[1] / (from_dy ? group_out : group_in) * std::ssize(channels));
  if (block_parts(problem).norm) {
    channels.resize(problem.output().shape[1]);
    std::iota(channels.begin(), channels.end(), 0);
  }
  Outputs outputs = problem.pass() == Pass::backward_filter ? Outputs{channels, {at[1] % group_in}}
                                                            : Outputs{{at[0]}, channels};
  for (int axis = 2; axis < at.size(); ++axis) {
    std::vector<std::int64_t>& reached = outputs.emplace_back();
    for (const std::int64_t copy : copies_along(problem, axis, at[axis]))
      add_reached(problem, axis, copy, reached);
    std::ranges::sort(reached);
    reached.erase(std::ranges::unique(reached).begin(), reached.end());
  }
  return outputs;
}

void add_offsets(const TensorDesc& desc, const Outputs& outputs, int axis, std::int64_t offset,
                 std::vector<std::int64_t>& offsets) {
  if (axis == desc.shape.size()) return offsets.push_back(offset);
  for (const std::int64_t index : outputs[axis])
    add_offsets(desc, outputs, axis + 1, offset + index * desc.strides[axis], offsets);
}

// The last element, where tiles reach past the end; the first; and some anywhere. Each has a
// channel of its own if there are few outputs, so that those of one do not hide the leaks of
// another.
std::vector<Dims> choose_places(const Problem& problem, const Dims& shape, std::uint64_t seed) {
  const bool is_gradient = problem.pass() == Pass::backward_filter;
  std::vector<Dims> places(
      is_gradient ? std::min<std::int64_t>(most_places, shape[1]) : most_places, shape);
  std::mt19937_64 generator(seed);
  for (std::int64_t number = 0; Dims& place : places) {
    for (int axis = 0; axis < shape.size(); ++axis) {
      const auto anywhere = static_cast<std::int64_t>(generator() % shape[axis]);
      place[axis] = number == 0 ? shape[axis] - 1 : (number == 1 ? 0 : anywhere);
    }
    if (is_gradient) place[1] = shape[1] - 1 - number * (shape[1] / std::ssize(places));
    ++number;
  }
  return places;
}

// A NaN among its terms makes an output NaN, and an infinity makes it infinite or NaN.
std::string probe_with(double special, TestTensors& test_tensors, const Executable& plan,
                       void* workspace) {
  const Problem& problem = test_tensors.problem();
  const Operand image = image_of(problem.pass());
  const TestTensor& output = test_tensors.output();
  std::vector<std::int64_t> expected;
  for (const Dims& place :
       choose_places(problem, test_tensors.operand(image).desc.shape, test_tensors.seed())) {
    test_tensors.spoil(image, place, special);
    add_offsets(output.desc, reached_by(problem, place), 0, output.origin, expected);
  }
  std::ranges::sort(expected);
  expected.erase(std::ranges::unique(expected).begin(), expected.end());

  const Results results = results_of_run(test_tensors, plan, workspace);
  const bool is_nan = std::isnan(special);
  // Where an activation is flat, its gradient is 0 whatever arrives.
  const std::vector<double> reached = results.at(expected);
  const auto stopped = has(problem, Operand::saved) ? std::ranges::count(reached, 0.0) : 0;
  const auto is_lost = [&](double result) {
    return is_nan ? !std::isnan(result) : std::isfinite(result);
  };
  if (const auto lost = std::ranges::count_if(reached, is_lost) - stopped; lost > 0) {
    return fmt::format("{} outputs are numbers although {} is among their terms", lost,
                       is_nan ? "a NaN" : "an infinity");
  }
  // Whatever spreads an infinity spreads a NaN too.
  if (!is_nan) return "";
  const std::int64_t leaks = results.count_nans() - std::ssize(expected) + stopped;
  return leaks == 0 ? "" : fmt::format("a NaN reaches {} outputs that it is no term of", leaks);
}

bool is_bounded(Activation activation) {
  return activation == Activation::relu6 || activation == Activation::sigmoid ||
         activation == Activation::hardsigmoid;
}

std::string probe_special_values(TestTensors& test_tensors, const Executable& plan,
                                 void* workspace) {
  using Limits = std::numeric_limits<double>;
  const Problem& problem = test_tensors.problem();
  // Elements that share an address would all be spoiled.
  if (problem.pass() == Pass::backward_bias ||
      overlaps_itself(test_tensors.operand(image_of(problem.pass())).desc)) {
    return "";
  }
  std::string fault = probe_with(Limits::quiet_NaN(), test_tensors, plan, workspace);
  // An activation may turn minus infinity into a number, and a bounded one infinity too.
  const Options& options = problem.options();
  if (!fault.empty() || options.activation != Activation::none || block_parts(problem).norm ||
      is_bounded(options.prologue.activation) ||
      (options.prologue.activation != Activation::none && block_parts(problem).input_affine))
    return fault;
  // Some of cuDNN's engines give 0 for minus infinity. The other factor has both signs.
  return probe_with(Limits::infinity(), test_tensors, plan, workspace);
}

// As large as the types hold exactly, for sums that the half types must round but can hold.
double largest_integer_for(const Problem& problem) {
  const double terms = problem.flops() / 2 / double(problem.output().element_count());
  return std::clamp(
      std::floor(std::min(std::sqrt(2e4 / std::sqrt(terms)), std::sqrt(0x1p24 / terms))), 1.0,
      255.0);
}

bool has_integer_factors(const Options& options) {
  return options.alpha == std::round(options.alpha) && options.beta == std::round(options.beta);
}

// Both return false, and leave the tensors, if the probe does not apply.
bool fill_with_integers(TestTensors& test_tensors) {
  const Problem& problem = test_tensors.problem();
  const Options& options = problem.options();
  if (const BlockParts parts = block_parts(problem); parts.input_affine || parts.extends_epilogue())
    return false;
  // With other factors, it still shows a half type that is rounded twice.
  if (!keeps_integers(options.activation) || !keeps_integers(options.prologue.activation) ||
      (!has_integer_factors(options) && size_of(problem.output().dtype) > 2) ||
      (problem.dtype() == DType::f16 && options.math.allow_half_accumulation)) {
    return false;
  }
  test_tensors.refill("integers", [&](const OperandEntry& entry, std::int64_t elements) {
    return Pattern::integers(entry.desc.dtype, entry.operand, elements, test_tensors.seed(),
                             largest_integer_for(problem));
  });
  return true;
}

// Each term is 1 and a little more than the bound, which a chain drops once it has grown long.
bool fill_with_equal_terms(TestTensors& test_tensors) {
  const Problem& problem = test_tensors.problem();
  const double bound = window_bound(problem);
  const double terms = problem.flops() / 2 / double(problem.output().element_count());
  const double rounding = size_of(problem.output().dtype) == 4 ? 0x1p-24 : 0x1p-53;
  if (bound > 1e-4 || terms * rounding < bound || block_parts(problem).norm) return false;
  const Operand image = image_of(problem.pass());
  test_tensors.refill("equal terms", [&](const OperandEntry& entry, std::int64_t elements) {
    const double excess = 0.99 * std::exp2(std::ceil(std::log2(bound)));
    return Pattern::constant(
        entry.desc.dtype, elements,
        entry.operand == image || entry.operand == Operand::x2 ? 1 + excess : 1);
  });
  return true;
}

std::string probe_integers(TestTensors& test_tensors, const Executable& plan, void* workspace) {
  if (!fill_with_integers(test_tensors)) return "";
  const Problem& problem = test_tensors.problem();
  const std::vector<Spot> spots = probed_spots(test_tensors);
  const std::vector<double> results = results_of_run(test_tensors, plan, workspace).at(spots);
  for (auto next = results.begin(); const Spot& spot : spots) {
    const double result = *next++;
    const double expected = visit_element(problem.output().dtype, [&]<class Element>(Element) {
      return double(narrow_to<Element>(spot.value));
    });
    const bool is_as_near =
        !has_integer_factors(problem.options()) &&
        std::abs(result - spot.value) <= std::abs(expected - spot.value) + 0x1p-16 * spot.total;
    if (result != expected && !is_as_near &&
        spot.total < (problem.dtype() == DType::f64 ? 0x1p53 : 0x1p24)) {
      return fmt::format("on integers, element [{}] is {}, expected {}",
                         fmt::join(spot.index.begin(), spot.index.end(), ", "), result, expected);
    }
  }
  return "";
}

// A quarter less than the bound is lost where the chain is so long that other terms could break it.
std::string probe_equal_terms(TestTensors& test_tensors, const Executable& plan, void* workspace) {
  if (!fill_with_equal_terms(test_tensors)) return "";
  const double bound = window_bound(test_tensors.problem());
  const std::vector<Spot> spots = probed_spots(test_tensors);
  const std::vector<double> results = results_of_run(test_tensors, plan, workspace).at(spots);
  for (auto next = results.begin(); const Spot& spot : spots) {
    if (const double error = std::abs(*next++ - spot.value); error > 0.75 * bound * spot.total)
      return fmt::format("a long sum of equal terms is off by {:.2g} of them", error / spot.total);
  }
  return "";
}

}  // namespace

std::string probe_windows(TestTensors& test_tensors, const Executable& plan, void* workspace) {
  if (is_empty(test_tensors.problem())) return "";
  try {
    std::string fault = probe_special_values(test_tensors, plan, workspace);
    if (fault.empty()) fault = probe_integers(test_tensors, plan, workspace);
    if (fault.empty()) fault = probe_equal_terms(test_tensors, plan, workspace);
    test_tensors.redraw(test_tensors.seed());
    return fault;
  } catch (const Error&) {
    test_tensors.redraw(test_tensors.seed());
    throw;
  }
}

void compute_probes_ahead(TestTensors& test_tensors) {
  if (is_empty(test_tensors.problem())) return;
  if (fill_with_integers(test_tensors)) probed_spots(test_tensors);
  if (fill_with_equal_terms(test_tensors)) probed_spots(test_tensors);
}

}  // namespace faltung
