#include "planner/tryout.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "planner/examiner.hpp"

namespace faltung {

void Tryout::prepare(Runner& runner, const Pin& pin) {
  site_.stop_if_asked();
  const Standing* known = find_standing(own_, runner.standing);
  if (runner.is_in() && known != nullptr && known->outcome == Outcome::barred)
    runner.standing = *known;
  try {
    if (runner.is_in()) plan_with_parts(runner, pin);
    runner.hold_to(request_.workspace_limit);
  } catch (const OutOfMemory& error) {
    // Giving way to a passing shortage would change a pick that must repeat.
    if (problem_.options().math.deterministic) throw;
    runner.drop(Outcome::over_budget, error.what());
  } catch (const Error& error) {
    runner.drop(Outcome::failed, error.what());
  }
  was_hindered_ |= runner.ran_short_under(request_.workspace_limit);
}

bool Tryout::admit(Runner& runner, const Pin& pin) {
  prepare(runner, pin);
  if (!runner.plan) return false;
  const Standing* listed = find_standing(own_, runner.standing);
  std::optional<Standing> known;
  if (listed != nullptr && listed->parts == runner.standing.parts) known = *listed;
  runner.standing.checked_by = known ? known->checked_by : 0;
  if (is_checked(runner.standing)) return true;
  if (request_.may_run) check(runner);
  if (runner.standing.outcome == Outcome::barred) record_(runner.standing);
  if (!runner.plan) return false;
  if (is_checked(runner.standing)) {
    if (!known) return true;
    known->checked_by = checker_version;
    record_(*known);
    return true;
  }
  was_hindered_ = true;
  // A rewrite's parts have been admitted in the same way.
  if (runner.algorithm->is_vendors() ||
      !take_config(runner.algorithm->offer(problem_), runner.config.name)) {
    runner.drop(Outcome::failed,
                request_.may_run
                    ? "it has not passed the check, and there is no memory to take it"
                    : "it has not passed the check, which a graph's capture rules out");
  }
  return runner.plan != nullptr;
}

void Tryout::plan_with_parts(Runner& runner, const Pin& pin) {
  const auto plan_within = [&](std::size_t limit) {
    std::vector<ExecutablePtr> parts;
    std::size_t largest = 0;
    runner.standing.parts.clear();
    runner.standing.deterministic = runner.config.deterministic;
    runner.standing.half_accumulation = runner.config.half_accumulation;
    for (const Problem& part : runner.config.parts) {
      Request request = request_;
      request.pin = pin.for_part(runner.standing.algorithm, parts.size());
      request.workspace_limit = limit;
      const Pick pick = solve_(part, request);
      was_hindered_ |= pick.is_makeshift;
      runner.standing.parts += fmt::format("({})", name_of(pick.standing));
      runner.standing.deterministic &= pick.standing.deterministic;
      runner.standing.half_accumulation |= pick.standing.half_accumulation;
      largest = std::max(largest, pick.plan->workspace_bytes());
      parts.push_back(pick.plan);
    }
    runner.make_plan(problem_, parts);
    return runner.standing.workspace_bytes - std::min(largest, runner.standing.workspace_bytes);
  };
  const std::size_t limit = request_.workspace_limit;
  const std::size_t own_bytes = plan_within(limit);
  // Leaner parts may leave room for the rewrite's own copies.
  if (runner.standing.workspace_bytes > limit && own_bytes <= limit) plan_within(limit - own_bytes);
}

void Tryout::check(Runner& runner) {
  std::optional<Examiner> examiner;
  try {
    examiner.emplace(site_, problem_).check(runner);
  } catch (const OutOfMemory& error) {
    was_hindered_ = true;
    const bool lacks_workspace = examiner && !problem_.options().math.deterministic;
    if (lacks_workspace) runner.drop(Outcome::over_budget, error.what());
  } catch (const Error& error) {
    runner.drop(Outcome::failed, error.what());
  }
}

}  // namespace faltung
