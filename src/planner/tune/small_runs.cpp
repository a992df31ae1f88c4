#include "planner/tune/small_runs.hpp"

#include <algorithm>
#include <cmath>

#include "planner/select/layer.hpp"
#include "planner/tune/timing.hpp"

namespace faltung {
namespace {

// Even a thousand times as long as this is no long wait.
constexpr double least_risky_seconds = 200e-6;
constexpr double smallest_share = 1.0 / 64;
constexpr double largest_share = 1.0 / 4;
// An estimate that is shorter than this, or near the best time, is not worth a second run.
constexpr double long_seconds = 20e-3;
constexpr double far_ratio = 8;

// A plain kernel for strided backward-data multiplies the zeros between the inputs too.
bool is_risky(const Problem& problem, const Backend& backend) {
  double seconds = least_seconds_of(problem, backend);
  for (const std::int64_t stride : problem.options().stride)
    seconds *= problem.pass() == Pass::backward_data ? double(stride) : 1;
  return seconds > least_risky_seconds;
}

}  // namespace

std::vector<SmallRun> plan_small_runs(const CandidateState& candidate, const Problem& problem,
                                      const Backend& backend, std::size_t workspace_limit) {
  const Algorithm& algorithm = *candidate.algorithm;
  if (!algorithm.is_vendors() || candidate.config.compile_seconds > 0 ||
      !is_risky(problem, backend)) {
    return {};
  }
  const WorkSize whole = work_of(problem);
  const Problem smaller = reduced(problem, {smallest_share * whole.flops, whole.image_bytes});
  const Problem larger = reduced(problem, {2.5 * smaller.flops(), whole.image_bytes});
  if (larger.flops() < 1.5 * smaller.flops() || larger.flops() > largest_share * whole.flops)
    return {};
  std::vector<SmallRun> runs;
  try {
    for (const Problem& part : {smaller, larger}) {
      const std::optional<Config> config = algorithm.find_config(part, candidate.config.name);
      if (!config) return {};
      runs.push_back({part.flops() / whole.flops, algorithm.plan(part, *config, {})});
      if (runs.back().plan->workspace_bytes() > workspace_limit) return {};
    }
  } catch (const Error&) {
    return {};
  }
  return runs;
}

double extrapolate(const std::vector<SmallRun>& runs, TestRunner& runner, Backend& backend,
                   double time_to_beat) {
  const auto seconds_of = [&](const SmallRun& run) {
    return race_time(backend, runner.work_of(*run.plan, false), 0).at_best;
  };
  const double first = seconds_of(runs.front());
  const double at_most = first / runs.front().share;
  if (at_most < long_seconds || (at_most < far_ratio * time_to_beat && std::isfinite(time_to_beat)))
    return 0;
  const double second = seconds_of(runs.back());
  const double slope = (second - first) / (runs.back().share - runs.front().share);
  return std::min(at_most, second + std::max(slope, 0.0) * (1 - runs.back().share));
}

}  // namespace faltung
