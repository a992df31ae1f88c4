#include "planner/select/transient_sizes.hpp"

#include <algorithm>
#include <map>

#include "planner/select/candidate_evaluator.hpp"
#include "planner/select/layer.hpp"
#include "planner/tune/compiler_pool.hpp"

namespace faltung {
namespace {

// At the device's peak, and by a config's own estimate. A few such runs lose less than the
// planning.
constexpr double longest_transient_problem = 30e-6;
constexpr double longest_transient_run = 300e-6;

bool can_serve_transient_size(const CandidateState& candidate) {
  return candidate.is_in() && candidate.config.has_kernels &&
         candidate.likely_seconds < longest_transient_run;
}

}  // namespace

bool is_shorter_than_planning(const Problem& problem, const Backend& backend) {
  return backend.plans_in_background() &&
         least_seconds_of(problem, backend) < longest_transient_problem;
}

std::optional<Pick> TransientSizes::recall(const Problem& problem, const Request& request) const {
  const RankingPtr checked = rankings_.checked_configs(rankings_.key_of(problem, request), request);
  if (!checked) return std::nullopt;
  std::multimap<double, std::pair<CandidateState, const CandidateRecord*>> by_estimate;
  for (const CandidateRecord& record : checked->candidates) {
    CandidateState candidate = source_.recall(problem, record);
    if (is_checked(record) && can_serve_transient_size(candidate))
      by_estimate.emplace(candidate.config.likely_seconds, std::pair(candidate, &record));
  }
  for (auto& [seconds, entry] : by_estimate) {
    auto& [candidate, passed] = entry;
    if (std::ranges::count(passed->checked_kernels, candidate.kernels_for(problem)) == 0 ||
        !admit(candidate, problem, request, passed)) {
      continue;
    }
    candidate.record.outcome = Outcome::timed;
    candidate.record.seconds = seconds;
    return Pick{.record = candidate.record,
                .plan = candidate.plan,
                .is_estimated = true,
                .origin = "from another size",
                .is_untuned = true};
  }
  return std::nullopt;
}

void TransientSizes::prepare(std::span<const Problem> problems, const Request& request) const {
  using Variants = std::map<std::string, std::pair<CandidateState, const Problem*>>;
  Variants best;
  std::ptrdiff_t best_score = 0;
  for (const CandidateState& offered : source_.enter(problems.front(), Pin(""), false)) {
    if (!can_serve_transient_size(offered)) continue;
    Variants variants;
    std::ptrdiff_t served = 0;
    for (const Problem& problem : problems) {
      const CandidateState candidate = source_.recall(problem, offered.record);
      if (!can_serve_transient_size(candidate)) continue;
      variants.try_emplace(candidate.kernels_for(problem), candidate, &problem);
      ++served;
    }
    // In a tie the faster one stays.
    if (const std::ptrdiff_t score = 2 * served - std::ssize(variants); score > best_score)
      std::tie(best, best_score) = std::pair(std::move(variants), score);
  }
  std::vector<Compilation> compilations;
  for (const auto& [kernels, variant] : best) {
    const auto& [candidate, problem] = variant;
    std::ranges::move(candidate.algorithm->compilations(*problem, candidate.config),
                      std::back_inserter(compilations));
  }
  compile_all(context_, std::move(compilations));
  for (auto& [kernels, variant] : best) {
    auto& [candidate, problem] = variant;
    admit(candidate, *problem, request, nullptr);
    rankings_.add_checked(rankings_.key_of(*problem, request), candidate.record);
  }
}

bool TransientSizes::admit(CandidateState& candidate, const Problem& problem,
                           const Request& request, const CandidateRecord* passed) const {
  const RankingPtr no_ranking;
  return CandidateEvaluator(
             context_, problem, request, no_ranking, [](const auto&) {}, nullptr)
      .admit(candidate, Pin(""), passed);
}

}  // namespace faltung
