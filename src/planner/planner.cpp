#include "planner/planner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "planner/select/layer.hpp"
#include "planner/select/search.hpp"
#include "planner/tune/compiler_pool.hpp"
#include "planner/tune/host_race.hpp"
#include "planner/tune/timing.hpp"
#include "planner/verify/checker.hpp"
#include "planner/verify/window_probe.hpp"
#include "problem/checked.hpp"
#include "problem/operands.hpp"
#include "runtime/thread_flag.hpp"

namespace faltung {

std::string to_string(const Candidate& candidate) {
  return join_name(candidate.algorithm, candidate.config);
}

Candidate candidate_of(const CandidateRecord& record, bool is_estimated) {
  const bool has_time = record.outcome == Outcome::timed;
  return {record.algorithm,
          record.config + record.parts,
          has_time ? std::optional(record.seconds) : std::nullopt,
          record.workspace_bytes,
          record.reason,
          record.deterministic,
          record.half_accumulation,
          has_time && is_estimated};
}

Candidate rival_of(const Pick& pick) {
  const CandidateRecord record = pick.rival.value_or(pick.record);
  Candidate rival = candidate_of(record, pick.is_estimated);
  if (record.outcome == Outcome::barred) rival.seconds = record.seconds;
  return rival;
}

void Planner::hold_to_budget(const Problem& problem, Request& request) const {
  // Measuring it calls the caller's allocator, so such a request comes with it.
  if (request.handover != nullptr) return;
  request.workspace_limit =
      std::min(request.workspace_limit, context_.workspace.budget(firm_claim_for(problem)));
}

// Measuring free memory takes longer than all else for a new size. A run that finds less falls
// back.
std::size_t Planner::recent_budget() {
  constexpr double valid_seconds = 1;
  if (const double now = context_.backend.now(); now >= budget_expiry_) {
    budget_ = context_.workspace.budget(Claim::firm);
    budget_expiry_ = now + valid_seconds;
  }
  return budget_;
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
  context_.log(problem, fmt::format("falling back from the pinned {}: {}", request.pin, reason));
  request.pin.clear();
  return step(request);
}

Problem Planner::as_allowed(const Problem& problem) const {
  if (context_.backend.allows_tf32() || !problem.options().math.allow_tf32) return problem;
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
    return Search(context_, source_, rankings_, problem, kept).decide();
  });
  pick.is_fallback |= met.pin != request.pin;
  race_host(context_, rankings_, problem, met, pick);
  return announce(problem, std::move(pick));
}

// As under a long filter, where a host's plain sums can take minutes, and all the memory.
bool Planner::needs_transform(const Problem& problem) const {
  constexpr double clear_ratio = 5;
  if (problem.pass() == Pass::backward_bias ||
      problem.flops() <= context_.backend.largest_deferred_race().value_or(WorkSize{}).flops) {
    return false;
  }
  const auto best_seconds = [&](const Problem& one) {
    return source_.enter(one, Pin("")).at(0).likely_seconds;
  };
  Options plain = problem.options();
  plain.math.allow_transforms = false;
  return clear_ratio * best_seconds(problem) <
         best_seconds({problem.pass(), operands_of(problem), plain});
}

Pick Planner::choose_at_once(const Problem& given, Request request) {
  const Problem problem = as_allowed(given);
  request.is_deferred = true;
  request.may_run = false;
  request.workspace_limit = std::min(request.workspace_limit, recent_budget());
  Search search(context_, source_, rankings_, problem, request);
  std::optional<Pick> pick = recall(search, problem, request);
  const bool is_guess = !pick;
  if (is_guess && races_host(problem, request) && !needs_transform(problem)) {
    context_.log(problem, "the host's kernel runs until it is tuned");
    pick = untuned_host(context_, problem, request);
  } else {
    if (is_guess) pick = guess_without_compiling(problem, request);
    if (!pick) pick = search.decide();
    pick->is_untuned |= is_guess;
    if (pick->is_untuned) pick->origin += ", until it is tuned";
    pick = announce(problem, std::move(*pick));
  }
  pick->wants_first_round = is_guess && (request.is_transient || !search.has_met_ranking());
  pick->obstacle = search.obstacle();
  return std::move(*pick);
}

std::optional<Pick> Planner::recall(Search& search, const Problem& problem,
                                    const Request& request) {
  const NoCompiling only_what_is_there;
  std::optional<Pick> pick = search.recall();
  if (pick) {
    race_host(context_, rankings_, problem, request, *pick);
    pick->is_untuned |= races_host(problem, request) && !pick->rival;
  }
  const bool needs_planning =
      !pick || (pick->is_estimated && pick->record.algorithm == host_algorithm);
  return request.is_transient && needs_planning ? transient_sizes_.recall(problem, request) : pick;
}

void Planner::prepare_for_sizes(std::vector<Problem> problems, const Request& request) {
  for (Problem& problem : problems) problem = as_allowed(problem);
  transient_sizes_.prepare(problems, request);
}

// As a rule that is a vendor's first choice. Its check takes far less time than a compiler.
std::optional<Pick> Planner::guess_without_compiling(const Problem& problem, Request request) {
  constexpr double longest_run_seconds = 0.05;
  if (!context_.backend.plans_in_background()) return std::nullopt;
  request.mode = Select::heuristic;
  request.may_run = true;
  try {
    const NoCompiling only_what_is_there;
    Pick pick = Search(context_, source_, rankings_, problem, request).decide();
    return pick.record.seconds < longest_run_seconds ? std::optional(pick) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::pair<Pick, std::vector<Candidate>> Planner::list(const Problem& given,
                                                      const Request& request) {
  const Problem problem = as_allowed(given);
  Request met = request;
  auto [pick, ranking] = keeping_pin_if_possible(problem, met, [&](Request kept) {
    if (kept.mode != Select::heuristic) kept.retune = Retune::always;
    Pick found = Search(context_, source_, rankings_, problem, kept).decide();
    return std::pair(std::move(found), Search(context_, source_, rankings_, problem, kept).rank());
  });
  pick.is_fallback |= met.pin != request.pin;
  const bool has_own_times = ranking->effort != Select::heuristic;
  const CandidateRecord* listed = find_candidate(ranking, pick.record);
  if (has_own_times && listed != nullptr && listed->outcome == Outcome::timed) {
    pick.record.seconds = listed->seconds;
    pick.is_estimated = false;
  }
  race_host(context_, rankings_, problem, met, pick);
  std::vector candidates{candidate_of(pick.record, pick.is_estimated)};
  for (const CandidateRecord& record : ranking->candidates) {
    if (&record != listed) candidates.push_back(candidate_of(record, !has_own_times));
  }
  if (pick.rival) {
    const Candidate rival = candidate_of(*pick.rival, pick.is_estimated);
    const auto is_ahead = [&](const Candidate& other) {
      return other.seconds && (!rival.seconds || other.seconds < rival.seconds);
    };
    candidates.insert(std::find_if_not(candidates.begin() + 1, candidates.end(), is_ahead), rival);
  }
  return {announce(problem, std::move(pick)), std::move(candidates)};
}

Pick Planner::plan_candidate(const Problem& given, const Request& request,
                             const Candidate& candidate) {
  const Problem problem = as_allowed(given);
  const std::string name = to_string(candidate);
  Request met = request;
  const RankingPtr ranking = keeping_pin_if_possible(problem, met, [&](const Request& kept) {
    return Search(context_, source_, rankings_, problem, kept).rank();
  });
  const std::string config = candidate.config.substr(0, candidate.config.find('('));
  const CandidateRecord* listed = find_candidate(ranking, {candidate.algorithm, config});
  // Not being timed is no fault: a find() under another selection may have listed it.
  if (listed == nullptr || (listed->outcome != Outcome::timed && !candidate.seconds) ||
      listed->outcome == Outcome::barred || listed->outcome == Outcome::failed) {
    reject("got candidate {} ({}), expected one that find() timed", name,
           listed == nullptr ? "unknown" : listed->reason);
  }
  Pick pick{*listed, nullptr, ranking->effort == Select::heuristic};
  pick.record.parts = candidate.config.substr(config.size());
  if (listed->outcome != Outcome::timed) {
    pick.record.outcome = Outcome::timed;
    pick.record.seconds = candidate.seconds.value_or(0);
    pick.record.reason.clear();
    pick.is_estimated = candidate.estimated;
  }
  // It may be slower than the pick, and need more than the limit.
  const Request any{.mode = Select::heuristic, .pin = met.pin};
  pick.plan = Search(context_, source_, rankings_, problem, any).rebuild(pick.record);
  pick.record.workspace_bytes = pick.plan->workspace_bytes();
  return pick;
}

void Planner::compile(std::span<const std::pair<Problem, Request>> tasks) {
  // Filter gradients take longest to compile. Started last, they would leave the other cores idle.
  std::vector<Compilation> compilations;
  std::vector<Compilation> quicker;
  std::map<std::string, std::vector<std::vector<std::int64_t>>> sizes_by_layer;
  for (auto [problem, request] : tasks) {
    context_.stop_if_asked();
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
    Search(context_, source_, rankings_, problem, request)
        .foresee(problem.pass() == Pass::backward_filter ? compilations : quicker);
  }
  std::ranges::move(quicker, std::back_inserter(compilations));
  compile_all(context_, std::move(compilations));
}

Support Planner::supports(const Problem& problem, std::string_view name) const {
  return source_.supports(as_allowed(problem), Pin(name));
}

double Planner::benchmark(const Problem& problem, const Executable& plan) const {
  const std::scoped_lock lock(context_.backend.own_stream_mutex());
  const Workspace::Lease scratch = context_.workspace.borrow(
      context_.heap, plan.workspace_bytes(), context_.workspace.budget(firm_claim_for(problem)));
  return benchmark_time(context_.backend, context_.heap, problem, plan, scratch.data());
}

Verdict Planner::verify(const Problem& problem, const Executable& plan, std::uint64_t seed) const {
  const std::scoped_lock lock(context_.backend.own_stream_mutex());
  const Workspace::Lease scratch = context_.workspace.borrow(
      context_.heap, plan.workspace_bytes(), context_.workspace.budget(firm_claim_for(problem)));
  TestTensors test_tensors(context_.backend, context_.heap, problem, seed);
  Verdict verdict = Checker(test_tensors, full_check, seed).check(plan, scratch.data());
  if (verdict.passed) verdict.reason = probe_windows(test_tensors, plan, scratch.data());
  verdict.passed = verdict.reason.empty();
  return verdict;
}

Pick Planner::announce(const Problem& problem, Pick pick) {
  const CandidateRecord& record = pick.record;
  if (!is_checked(record)) context_.telemetry.add(&Statistics::unchecked);
  context_.log(problem, fmt::format("picked {} ({}{:.1f} us, {} bytes of workspace{}) {}",
                                    name_of(record), pick.is_estimated ? "about " : "",
                                    record.seconds * 1e6, record.workspace_bytes,
                                    is_checked(record) ? "" : ", unchecked", pick.origin));
  return pick;
}

}  // namespace faltung
