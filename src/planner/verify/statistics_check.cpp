#include "planner/verify/statistics_check.hpp"

#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "problem/layout.hpp"

namespace faltung {
namespace {

constexpr double statistics_bound = 1e-5;

// The elements of the output behind the statistic with that number.
std::vector<std::int64_t> offsets_behind(const TestTensor& output, std::int64_t groups,
                                         std::int64_t number) {
  TensorDesc part = output.desc;
  Dims first{0, number};
  part.shape[1] = 1;
  if (groups > 0) {
    part.shape[0] = 1;
    part.shape[1] = output.desc.shape[1] / groups;
    first = {number / groups, number % groups * part.shape[1]};
  }
  std::vector<std::int64_t> offsets;
  for_each_offset(part, output.offset_of(first), [&](std::int64_t at) { offsets.push_back(at); });
  return offsets;
}

}  // namespace

std::string check_statistics(const TestTensors& test_tensors, const Results& output) {
  const TestTensor& means = test_tensors.operand(Operand::mean);
  const std::int64_t count = means.desc.element_count();
  if (count == 0) return "";
  const Results mean_results(test_tensors.backend(), means);
  const TestTensor& variances = test_tensors.operand(Operand::variance);
  const Results variance_results(test_tensors.backend(), variances);
  for (const Results* results : {&mean_results, &variance_results}) {
    if (results->count_nans() > 0) return "some statistics are NaN or were not written";
    if (!results->is_all_else_intact()) return "memory outside the statistics was written";
  }
  for (const std::int64_t number : {count / 3, count - 1}) {
    const std::vector<double> values =
        output.at(offsets_behind(test_tensors.output(), statistics_groups(means.desc), number));
    const double mean = std::reduce(values.begin(), values.end()) / double(values.size());
    // An output that has overflowed has no statistics to compare.
    if (!std::isfinite(mean)) continue;
    double variance = 0;
    for (const double value : values) variance += (value - mean) * (value - mean);
    variance /= double(values.size());
    const double got_mean = mean_results.at(std::vector{means.origin + number})[0];
    const double got_variance = variance_results.at(std::vector{variances.origin + number})[0];
    const bool is_near =
        std::abs(got_mean - mean) <= statistics_bound * (std::abs(mean) + std::sqrt(variance)) &&
        std::abs(got_variance - variance) <= 10 * statistics_bound * variance + 1e-13 * mean * mean;
    if (!is_near) {
      return fmt::format("statistics number {} are {} and {}, expected {} and {}", number, got_mean,
                         got_variance, mean, variance);
    }
  }
  return "";
}

}  // namespace faltung
