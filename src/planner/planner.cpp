#include "planner/planner.hpp"

#include <algorithm>
#include <map>

#include "planner/checker.hpp"
#include "planner/compiler_pool.hpp"
#include "planner/layer.hpp"
#include "planner/search.hpp"
#include "planner/timing.hpp"
#include "planner/window_probe.hpp"
#include "problem/checked.hpp"
#include "problem/operands.hpp"

namespace faltung {

std::string to_string(const Candidate& candidate) {
  return join_name(candidate.algorithm, candidate.config);
}

Candidate candidate_of(const Standing& standing, bool is_estimated) {
  const bool has_time = standing.outcome == Outcome::timed;
  return {standing.algorithm,
          standing.config + standing.parts,
          has_time ? std::optional(standing.seconds) : std::nullopt,
          standing.workspace_bytes,
          standing.reason,
          standing.deterministic,
          standing.half_accumulation,
          has_time && is_estimated};
}

void Planner::hold_to_budget(const Problem& problem, Request& request) const {
  request.workspace_limit =
      std::min(request.workspace_limit, site_.workspace.budget(firm_claim_for(problem)));
}

// Takes the pin out of `request` if it cannot be kept.
template <class Step>
auto Planner::keeping_pin_if_possible(const Problem& problem, Request& request, const Step& step) {
  hold_to_budget(problem, request);
  if (request.pin.empty()) return step(request);
  std::string reason;
  try {
    return step(request);
  } catch (const Error& error) {
    const Support support = supports(problem, request.pin);
    if (request.strict && support) throw;
    reason = support ? error.what() : support.reason;
  }
  if (request.strict) {
    reject("the algorithm is {}, expected one that takes {}: {}", request.pin, to_string(problem),
           reason);
  }
  site_.log(problem, fmt::format("falling back from the pinned {}: {}", request.pin, reason));
  request.pin.clear();
  return step(request);
}

Problem Planner::as_allowed(const Problem& problem) const {
  if (site_.backend.allows_tf32() || !problem.options().math.allow_tf32) return problem;
  Options options = problem.options();
  options.math.allow_tf32 = false;
  return problem.pass() == Pass::backward_bias
             ? Problem::backward_bias(problem.y(), problem.output(), options)
             : Problem(problem.pass(), operands_of(problem), options);
}

Pick Planner::choose(const Problem& given, const Request& request) {
  const Problem problem = as_allowed(given);
  Request met = request;
  Pick pick = keeping_pin_if_possible(problem, met, [&](const Request& kept) {
    return Search(site_, roster_, rankings_, problem, kept).decide();
  });
  pick.is_fallback |= met.pin != request.pin;
  return announce(problem, std::move(pick));
}

std::pair<Pick, std::vector<Candidate>> Planner::list(const Problem& given,
                                                      const Request& request) {
  const Problem problem = as_allowed(given);
  Request met = request;
  auto [pick, ranking] = keeping_pin_if_possible(problem, met, [&](Request kept) {
    if (kept.mode != Select::heuristic) kept.retune = Retune::always;
    Pick found = Search(site_, roster_, rankings_, problem, kept).decide();
    return std::pair(std::move(found), Search(site_, roster_, rankings_, problem, kept).rank());
  });
  pick.is_fallback |= met.pin != request.pin;
  const bool has_own_times = ranking->effort != Select::heuristic;
  const Standing* listed = find_standing(ranking, pick.standing);
  if (has_own_times && listed != nullptr && listed->outcome == Outcome::timed) {
    pick.standing.seconds = listed->seconds;
    pick.is_estimated = false;
  }
  std::vector candidates{candidate_of(pick.standing, pick.is_estimated)};
  for (const Standing& standing : ranking->standings) {
    if (&standing != listed) candidates.push_back(candidate_of(standing, !has_own_times));
  }
  return {announce(problem, std::move(pick)), std::move(candidates)};
}

Pick Planner::plan_candidate(const Problem& given, const Request& request,
                             const Candidate& candidate) {
  const Problem problem = as_allowed(given);
  const std::string name = to_string(candidate);
  Request met = request;
  const RankingPtr ranking = keeping_pin_if_possible(problem, met, [&](const Request& kept) {
    return Search(site_, roster_, rankings_, problem, kept).rank();
  });
  const std::string config = candidate.config.substr(0, candidate.config.find('('));
  const Standing* listed = find_standing(ranking, {candidate.algorithm, config});
  // Not being timed is no fault: a find() under another selection may have listed it.
  if (listed == nullptr || (listed->outcome != Outcome::timed && !candidate.seconds) ||
      listed->outcome == Outcome::barred || listed->outcome == Outcome::failed) {
    reject("got candidate {} ({}), expected one that find() timed", name,
           listed == nullptr ? "unknown" : listed->reason);
  }
  Pick pick{*listed, nullptr, ranking->effort == Select::heuristic};
  pick.standing.parts = candidate.config.substr(config.size());
  if (listed->outcome != Outcome::timed) {
    pick.standing.outcome = Outcome::timed;
    pick.standing.seconds = candidate.seconds.value_or(0);
    pick.standing.reason.clear();
    pick.is_estimated = candidate.estimated;
  }
  // It may be slower than the pick, and need more than the limit.
  const Request any{.mode = Select::heuristic, .pin = met.pin};
  pick.plan = Search(site_, roster_, rankings_, problem, any).rebuild(pick.standing);
  pick.standing.workspace_bytes = pick.plan->workspace_bytes();
  return pick;
}

void Planner::compile(std::span<const std::pair<Problem, Request>> tasks) {
  // Filter gradients take longest to compile. Started last, they would leave the other cores idle.
  std::vector<Compilation> compilations;
  std::vector<Compilation> quicker;
  std::map<std::string, std::vector<std::vector<std::int64_t>>> sizes_by_layer;
  for (auto [problem, request] : tasks) {
    site_.stop_if_asked();
    problem = as_allowed(problem);
    auto& earlier = sizes_by_layer[layer_text(problem)];
    const std::vector<std::int64_t> sizes = sizes_of(problem);
    const bool will_borrow =
        std::ranges::any_of(earlier, [&, retune = request.retune](auto& other) {
          return retune == Retune::never ||
                 (retune == Retune::when_far && distance_between(sizes, other) <= 1);
        });
    if (will_borrow) continue;
    earlier.push_back(sizes);
    hold_to_budget(problem, request);
    Search(site_, roster_, rankings_, problem, request)
        .foresee(problem.pass() == Pass::backward_filter ? compilations : quicker);
  }
  std::ranges::move(quicker, std::back_inserter(compilations));
  compile_all(site_, std::move(compilations));
}

Support Planner::supports(const Problem& problem, std::string_view name) const {
  return roster_.supports(as_allowed(problem), Pin(name));
}

double Planner::benchmark(const Problem& problem, const Executable& plan) const {
  const Workspace::Lease scratch = site_.workspace.borrow(
      plan.workspace_bytes(), site_.workspace.budget(firm_claim_for(problem)));
  return benchmark_time(site_.backend, site_.heap, problem, plan, scratch.data());
}

Verdict Planner::verify(const Problem& problem, const Executable& plan, std::uint64_t seed) const {
  const Workspace::Lease scratch = site_.workspace.borrow(
      plan.workspace_bytes(), site_.workspace.budget(firm_claim_for(problem)));
  Trial trial(site_.backend, site_.heap, problem, seed);
  Verdict verdict = Checker(trial, full_check, seed).check(plan, scratch.data());
  if (verdict.passed) verdict.reason = probe_windows(trial, plan, scratch.data());
  verdict.passed = verdict.reason.empty();
  return verdict;
}

Pick Planner::announce(const Problem& problem, Pick pick) {
  const Standing& standing = pick.standing;
  if (!is_checked(standing)) site_.telemetry.add(&Statistics::unchecked);
  site_.log(problem, fmt::format("picked {} ({}{:.1f} us, {} bytes of workspace{}) {}",
                                 name_of(standing), pick.is_estimated ? "about " : "",
                                 standing.seconds * 1e6, standing.workspace_bytes,
                                 is_checked(standing) ? "" : ", unchecked", pick.origin));
  return pick;
}

}  // namespace faltung
