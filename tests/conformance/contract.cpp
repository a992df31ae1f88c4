#include "conformance/contract.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>

#include "problem/operands.hpp"

namespace faltung::test {
namespace {

double bound_of(const Problem& problem) {
  const MathPolicy& math = problem.options().math;
  const std::array bounds{1e-12, math.allow_tf32 ? 1e-3 : 1e-5,
                          math.allow_half_accumulation ? 1e-2 : 1e-3, 5e-3};
  return bounds[static_cast<std::size_t>(problem.dtype())];
}

bool is_exact_on_integers(const Problem& problem) {
  const Options& options = problem.options();
  return options.activation <= Activation::relu && options.alpha == std::round(options.alpha) &&
         options.beta == std::round(options.beta) &&
         (problem.dtype() != DType::f16 || !options.math.allow_half_accumulation);
}

double norm(const Values& values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum);
}

// Of the elements of each index on one axis.
std::int64_t inner_count(const TensorDesc& desc, int axis) {
  std::int64_t count = 1;
  while (++axis < desc.shape.size()) count *= desc.shape[axis];
  return count;
}

}  // namespace

Contract::Contract(const Problem& problem, Data data, OperandValues operands)
    : problem_(problem),
      data_(data),
      expected_(reference(problem, operands)),
      may_be_nan_(expected_.values.size()) {
  if (data == Data::spoiled_filter && problem.pass() != Pass::backward_bias)
    free_outputs_of_spoiled_filter(std::move(operands));
}

// Counts the spoiled values among each output's terms, and those that could be.
void Contract::free_outputs_of_spoiled_filter(OperandValues operands) {
  const Pass pass = problem_.pass();
  std::ranges::fill(values_of(operands, image_of(pass)), 1);
  const TensorDesc& filter = *find_operand(problem_, filter_of(pass));
  const std::int64_t group_out = problem_.w().shape[0] / problem_.options().groups;
  std::map<std::int64_t, double> spoiled;
  for (std::int64_t at = 0; double& value : values_of(operands, filter_of(pass))) {
    const std::int64_t outer = at / inner_count(filter, 0);
    const std::int64_t inner = at++ / inner_count(filter, 1) % filter.shape[1];
    const std::array channels{outer, outer / group_out * filter.shape[1] + inner, inner};
    value = std::isfinite(value) ? 0 : 1;
    if (value != 0) ++spoiled[channels.at(static_cast<std::size_t>(pass))];
  }
  Options options = problem_.options();
  options.alpha = 1;
  options.beta = 0;
  const Values met =
      reference({pass, {problem_.x(), problem_.w(), problem_.y()}, options}, operands).sums;
  const TensorDesc& output = problem_.output();
  const int axis = pass == Pass::backward_filter ? 0 : 1;
  for (std::int64_t at = 0; at < std::ssize(met); ++at)
    may_be_nan_[at] = met[at] < spoiled[at / inner_count(output, axis) % output.shape[axis]];
}

bool Contract::is_kept(std::size_t at, double result) const {
  const auto type = static_cast<std::size_t>(problem_.dtype());
  const Options& options = problem_.options();
  const double wanted = expected_.values[at];
  const double total = expected_.totals[at];
  const bool is_smooth = options.activation > Activation::relu;
  if (std::isnan(result) && may_be_nan_[at]) return true;
  // GELU and SiLU of minus infinity are NaN by their formulas, and 0 by their limits.
  if (is_smooth && expected_.sums[at] == -std::numeric_limits<double>::infinity()) return true;
  if (!std::isfinite(expected_.sums[at]))
    return result == wanted || (std::isnan(result) && std::isnan(wanted));
  if (total == 0 && std::isfinite(result)) return result == 0;
  if (data_ == Data::integers && is_exact_on_integers(problem_) && total < 0x1p24)
    return result == round_to(problem_.dtype(), wanted);

  const bool is_tf32 = problem_.dtype() == DType::f32 && options.math.allow_tf32;
  constexpr std::array smallest{0x1p-1022, 0x1p-126, 0x1p-14, 0x1p-126};
  // A smooth activation may follow the rounding of the sum.
  const double limit =
      bound_of(problem_) * (is_tf32 ? 2 : 1) * (is_smooth ? 2 : 1) * total + smallest.at(type);
  if (std::isfinite(result)) return std::abs(result - wanted) <= limit;
  constexpr std::array largest{0x1p1023, 0x1p127, 0x1p15, 0x1p127};
  if (problem_.dtype() == DType::f16 && !options.math.allow_half_accumulation && !is_smooth)
    return result == round_to(DType::f16, wanted + limit) ||
           result == round_to(DType::f16, wanted - limit);
  // Terms so large may overflow on the way, in some order.
  return std::max(total, expected_.product_totals[at]) >= largest.at(type);
}

std::string Contract::find_breach_of_norm(const Values& result) const {
  const double bound = bound_of(problem_);
  const double typical = norm(expected_.magnitudes) / std::sqrt(double(result.size()));
  const double underflow = problem_.dtype() == DType::f16 ? 0x1p-24 : 0;
  Values errors(result.size());
  for (std::size_t at = 0; at < result.size(); ++at) {
    const double wanted = expected_.values[at];
    errors[at] = std::max(std::abs(result[at] - wanted) - underflow, 0.0);
    if (!(errors[at] <=
          8 * bound * std::max({std::abs(wanted), expected_.magnitudes[at], typical})))
      return fmt::format("element {} is {}, expected {}", at, result[at], wanted);
  }
  // A few outputs may all cancel by chance; only then do the terms set the scale.
  const double scale = std::max(norm(expected_.values), norm(expected_.magnitudes) / 2);
  if (norm(errors) <= bound * scale) return "";
  return fmt::format("the error is {:.2e}, expected at most {:.0e}", norm(errors) / scale, bound);
}

std::string Contract::find_breach(const Values& result) const {
  for (std::size_t at = 0; at < result.size(); ++at) {
    if (is_kept(at, result[at])) continue;
    return fmt::format("on {} data, element {} is {}, expected {} from terms of {} in all",
                       to_string(data_), at, result[at], expected_.values[at],
                       expected_.totals[at]);
  }
  return data_ == Data::random ? find_breach_of_norm(result) : "";
}

}  // namespace faltung::test
