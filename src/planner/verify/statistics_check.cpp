#include "planner/verify/statistics_check.hpp"

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <numeric>

#include "planner/verify/spot_sums.hpp"
#include "problem/layout.hpp"

namespace faltung {
namespace {

constexpr double statistics_bound = 1e-5;

// The elements of a tensor like the output that are behind the statistic with that number.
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

std::string fault_in(std::string_view name, const Results& first, const Results& second) {
  for (const Results* results : {&first, &second}) {
    if (results->count_nans() > 0) return fmt::format("some {} are NaN or were not written", name);
    if (!results->is_all_else_intact())
      return fmt::format("memory outside the {} was written", name);
  }
  return "";
}

}  // namespace

std::string check_gradient_sums(const TestTensors& test_tensors, const Results& output) {
  const TestTensor& sums = test_tensors.operand(Operand::sum);
  const std::int64_t count = sums.desc.element_count();
  if (count == 0) return "";
  const TestTensor& products = test_tensors.operand(Operand::product_sum);
  const Results sum_results(test_tensors.backend(), sums);
  const Results product_results(test_tensors.backend(), products);
  if (std::string fault = fault_in("sums", sum_results, product_results); !fault.empty())
    return fault;
  const TestTensor& saved = test_tensors.operand(Operand::saved);
  const Dims& shape = saved.desc.shape;
  const std::int64_t groups = statistics_groups(sums.desc);
  for (const std::int64_t number : {count / 3, count - 1}) {
    const std::vector<double> values =
        output.at(offsets_behind(test_tensors.output(), groups, number));
    const std::vector<std::int64_t> offsets = offsets_behind(saved, groups, number);
    std::array<double, 2> wanted{};
    std::array<double, 2> sizes{};
    for (std::size_t at = 0; at < values.size(); ++at) {
      const std::int64_t image =
          (offsets[at] - saved.origin) / (saved.desc.element_count() / shape[0]);
      const double distance =
          saved.pattern.values()[offsets[at] % saved.pattern.period()] -
          coefficient_at(test_tensors, Operand::saved_mean, {image, number % shape[1]}, 0);
      wanted = {wanted[0] + values[at], wanted[1] + values[at] * distance};
      sizes = {sizes[0] + std::abs(values[at]), sizes[1] + std::abs(values[at] * distance)};
    }
    const std::array got{sum_results.at(std::vector{sums.origin + number})[0],
                         product_results.at(std::vector{products.origin + number})[0]};
    for (std::size_t which = 0; which < 2; ++which) {
      // An output that has overflowed has no sums to compare.
      if (std::isfinite(sizes[which]) &&
          !(std::abs(got[which] - wanted[which]) <= statistics_bound * sizes[which])) {
        return fmt::format("sums number {} are {} and {}, expected {} and {}", number, got[0],
                           got[1], wanted[0], wanted[1]);
      }
    }
  }
  return "";
}

std::string check_statistics(const TestTensors& test_tensors, const Results& output) {
  const TestTensor& means = test_tensors.operand(Operand::mean);
  const std::int64_t count = means.desc.element_count();
  if (count == 0) return "";
  const Results mean_results(test_tensors.backend(), means);
  const TestTensor& variances = test_tensors.operand(Operand::variance);
  const Results variance_results(test_tensors.backend(), variances);
  if (std::string fault = fault_in("statistics", mean_results, variance_results); !fault.empty())
    return fault;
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
