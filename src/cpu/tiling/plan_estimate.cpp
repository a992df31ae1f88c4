#include "cpu/tiling/plan_estimate.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cpu/tiling/correlation.hpp"
#include "cpu/tiling/costs.hpp"

namespace faltung::cpu {
namespace {

// A dilation or a filter can be so large that no task, however small, fits any cache.
constexpr double most_task_bytes = 64 << 20;
constexpr double most_phases = 256;
// Forward and backward-data sum in two levels, whose rounding errors near the bound beyond this.
constexpr double most_terms = 1 << 21;

}  // namespace

Offer EstimatedAlgorithm::make_offer(const Problem& problem) const {
  if (const auto reason = refusal_to_convolve(problem)) return refuse(*reason);
  if (const double phases = count_phases(problem); phases > most_phases) {
    return refuse(fmt::format("the stride has {} phases, more than {}", phases, most_phases));
  }
  if (const double terms = count_terms(problem);
      problem.pass() != Pass::backward_filter && terms > most_terms) {
    return refuse(fmt::format("a result sums {:.0f} terms, more than {}", terms, most_terms));
  }
  Offer listed = list_configs(problem);
  if (listed.configs.empty()) return listed;
  Offer offer;
  for (Config& config : listed.configs) {
    const PlanEstimate one = estimate(problem, config);
    if (one.task_bytes <= most_task_bytes)
      offer.configs.push_back(estimated(std::move(config), one.cycles));
  }
  if (offer.configs.empty()) {
    return refuse(fmt::format("the smallest tile needs more than {} bytes", most_task_bytes));
  }
  std::ranges::stable_sort(offer.configs, {}, &Config::likely_seconds);
  return offer;
}

ExecutablePtr EstimatedAlgorithm::plan(const Problem& problem, const Config& config,
                                       const std::vector<ExecutablePtr>& /*parts*/) const {
  return estimate(problem, config).make();
}

}  // namespace faltung::cpu
