#include "planner/select/candidate_evaluator.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "planner/tune/handover.hpp"
#include "planner/tune/test_runner.hpp"

namespace faltung {

void CandidateEvaluator::prepare(CandidateState& candidate, const Pin& pin) {
  context_.stop_if_asked();
  const CandidateRecord* known = find_candidate(own_, candidate.record);
  if (candidate.is_in() && known != nullptr && known->outcome == Outcome::barred)
    candidate.record = *known;
  try {
    if (candidate.is_in()) plan_with_parts(candidate, pin);
    candidate.hold_to(request_.workspace_limit);
  } catch (const OutOfMemory& error) {
    // Giving way to a brief shortage would change a pick that must repeat.
    if (problem_.options().math.deterministic) throw;
    candidate.drop(Outcome::over_budget, error.what());
  } catch (const Error& error) {
    candidate.drop(Outcome::failed, error.what());
  }
  was_hindered_ |= candidate.ran_short_under(request_.workspace_limit);
}

bool CandidateEvaluator::admit(CandidateState& candidate, const Pin& pin,
                               const CandidateRecord* passed) {
  prepare(candidate, pin);
  if (!candidate.plan) return false;
  const CandidateRecord* listed = find_candidate(own_, candidate.record);
  std::optional<CandidateRecord> known;
  if (listed != nullptr && listed->parts == candidate.record.parts) known = *listed;
  candidate.record.checked_by = known ? known->checked_by : 0;
  if (!is_checked(candidate.record) && passed != nullptr && is_trusted(candidate, *passed))
    candidate.record.checked_by = checker_version;
  if (is_checked(candidate.record)) return true;
  if (request_.may_run) check(candidate);
  if (candidate.record.outcome == Outcome::barred) keep_verdict_(candidate.record);
  if (!candidate.plan) return false;
  if (is_checked(candidate.record)) {
    if (!known) return true;
    known->checked_by = checker_version;
    known->checked_kernels = candidate.record.checked_kernels;
    keep_verdict_(*known);
    return true;
  }
  was_hindered_ = true;
  if (!is_covered(candidate)) candidate.drop(Outcome::failed, reason_to_distrust(candidate));
  return candidate.plan != nullptr;
}

void CandidateEvaluator::plan_with_parts(CandidateState& candidate, const Pin& pin) {
  const auto plan_within = [&](std::size_t limit) {
    std::vector<ExecutablePtr> parts;
    std::size_t largest = 0;
    candidate.record.parts.clear();
    candidate.record.deterministic = candidate.config.deterministic;
    candidate.record.half_accumulation = candidate.config.half_accumulation;
    for (const Problem& part : candidate.config.parts) {
      Request request = request_;
      request.pin = pin.for_part(candidate.record.algorithm, parts.size());
      request.workspace_limit = limit;
      const Pick pick = solve_(part, request);
      was_hindered_ |= pick.is_provisional;
      candidate.record.parts += fmt::format("({})", name_of(pick.record));
      candidate.record.deterministic &= pick.record.deterministic;
      candidate.record.half_accumulation |= pick.record.half_accumulation;
      largest = std::max(largest, pick.plan->workspace_bytes());
      parts.push_back(pick.plan);
    }
    candidate.make_plan(problem_, parts);
    return candidate.record.workspace_bytes - std::min(largest, candidate.record.workspace_bytes);
  };
  const std::size_t limit = request_.workspace_limit;
  const std::size_t own_bytes = plan_within(limit);
  // Leaner parts may leave room for the rewrite's own copies.
  if (candidate.record.workspace_bytes > limit && own_bytes <= limit)
    plan_within(limit - own_bytes);
}

// By the conformance tests. A rewrite's parts have been admitted in the same way.
bool CandidateEvaluator::is_covered(const CandidateState& candidate) const {
  return !candidate.algorithm->is_vendors() &&
         take_config(candidate.algorithm->offer(problem_), candidate.config.name);
}

bool CandidateEvaluator::is_trusted(const CandidateState& candidate,
                                    const CandidateRecord& passed) const {
  return (candidate.config.has_kernels &&
          std::ranges::count(passed.checked_kernels, candidate.kernels_for(problem_)) > 0) ||
         is_covered(candidate);
}

std::string CandidateEvaluator::reason_to_distrust(const CandidateState& candidate) const {
  if (request_.may_run) return "it has not passed the check, and there is no memory to take it";
  if (!request_.is_deferred)
    return "it has not passed the check, which a graph's capture rules out";
  return candidate.config.has_kernels
             ? "it has not passed the check with the kernels " + candidate.kernels_for(problem_)
             : "it has not passed the check on " + to_string(problem_);
}

void CandidateEvaluator::check(CandidateState& candidate) {
  bool has_tensors = false;
  try {
    on_device(context_, problem_, request_, [&](const Request& now) {
      TestRunner runner(context_, problem_, now);
      has_tensors = true;
      runner.check(candidate);
    });
  } catch (const OutOfMemory& error) {
    was_hindered_ = true;
    const bool lacks_workspace = has_tensors && !problem_.options().math.deterministic;
    if (lacks_workspace) candidate.drop(Outcome::over_budget, error.what());
  } catch (const Error& error) {
    candidate.drop(Outcome::failed, error.what());
  }
}

}  // namespace faltung
