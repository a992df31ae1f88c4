#include "planner/verify/checker.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "planner/verify/results.hpp"
#include "planner/verify/statistics_check.hpp"
#include "problem/accuracy.hpp"
#include "problem/names.hpp"

namespace faltung {
namespace {

// One element may be this many times further off than the norm allows on average.
constexpr double element_slack = 8;
// Its sums are long and all alike, so a few of them tell.
constexpr std::int64_t least_side_spots = 4;

struct Range {
  double largest;
  double smallest_step;
};

Range range_of(DType dtype) {
  if (dtype == DType::f16) return {65504, 0x1p-24};
  if (dtype == DType::f64) return {std::numeric_limits<double>::max(), 0x1p-1022};
  return {0x1.fep127, 0x1p-126};
}

void compare_spots(DType dtype, const std::vector<double>& results, const std::vector<Spot>& spots,
                   Verdict& verdict) {
  const auto [largest, smallest_step] = range_of(dtype);
  double reference_norm = 0;
  double magnitude_norm = 0;
  for (const Spot& spot : spots) {
    reference_norm = std::hypot(reference_norm, spot.value);
    magnitude_norm = std::hypot(magnitude_norm, spot.magnitude);
  }
  const double typical = reference_norm / std::sqrt(static_cast<double>(spots.size()));
  double error_norm = 0;
  for (auto next = results.begin(); const Spot& spot : spots) {
    // Overflow and underflow of the output type are no fault of the algorithm.
    const double result = *next++;
    const double distance =
        std::abs(std::clamp(result, -largest, largest) - std::clamp(spot.value, -largest, largest));
    const double error = distance <= smallest_step ? 0 : distance;
    error_norm = std::hypot(error_norm, error);
    const double scale = std::max({std::abs(spot.value), spot.magnitude, typical});
    if (!(error <= element_slack * verdict.bound * scale) && verdict.reason.empty()) {
      verdict.reason =
          fmt::format("element [{}] is {}, expected {}",
                      fmt::join(spot.index.begin(), spot.index.end(), ", "), result, spot.value);
    }
  }
  // A handful of outputs can all cancel by chance, which leaves no norm to be relative to.
  verdict.error = error_norm == 0 ? 0 : error_norm / std::max(reference_norm, magnitude_norm / 2);
  if (!(verdict.error <= verdict.bound) && verdict.reason.empty()) {
    verdict.reason =
        fmt::format("the error is {:.2e}, expected at most {:.2e}", verdict.error, verdict.bound);
  }
}

}  // namespace

Checker::Checker(const TestTensors& test_tensors, const CheckEffort& effort, std::uint64_t seed)
    : test_tensors_(test_tensors),
      bound_(error_bound(test_tensors.problem()) * effort.share_of_bound) {
  const Problem& problem = test_tensors.problem();
  for (const OperandEntry& entry : problem.operands()) {
    if (!entry.is_written() || is_summary(entry.operand)) continue;
    const bool is_side = entry.role == Role::side_output;
    outputs_.push_back(
        {test_tensors.operand(entry.operand),
         is_side ? fmt::format("in {}, ", name_in(problem.pass(), entry.operand)) : "",
         reference_spots(test_tensors, entry.operand, effort.multiply_adds,
                         is_side ? least_side_spots : effort.least_spots, seed)});
  }
}

Verdict Checker::check(const Executable& plan, void* workspace) const {
  test_tensors_.run_afresh(plan, workspace);
  Verdict verdict;
  verdict.bound = bound_;
  for (const Output& output : outputs_) {
    const Results results(test_tensors_.backend(), output.tensor);
    Verdict own;
    own.bound = bound_;
    compare_spots(output.tensor.desc.dtype, results.at(output.spots), output.spots, own);
    if (const std::int64_t nans = results.count_nans(); nans > 0) {
      own.reason = fmt::format("{} outputs are NaN or were not written", nans);
    } else if (!results.is_all_else_intact()) {
      own.reason = "memory outside the output was written";
    } else if (own.reason.empty() && has(test_tensors_.problem(), Operand::mean)) {
      own.reason = check_statistics(test_tensors_, results);
    } else if (own.reason.empty() && has(test_tensors_.problem(), Operand::sum)) {
      own.reason = check_gradient_sums(test_tensors_, results);
    }
    verdict.compared_elements += std::ssize(output.spots);
    if (!(own.error <= verdict.error)) verdict.error = own.error;
    if (own.reason.empty()) continue;
    verdict.reason = output.label + own.reason;
    return verdict;
  }
  verdict.passed = true;
  return verdict;
}

}  // namespace faltung
