#include "planner/search.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "planner/compiler_pool.hpp"
#include "planner/layer.hpp"
#include "planner/race.hpp"
#include "planner/triage.hpp"
#include "problem/operands.hpp"

namespace faltung {
namespace {

// When a ranking's pick does not apply, a runner-up this close serves instead of a tuning.
constexpr double runner_up_ratio = 1.25;

bool has_times(const Ranking& ranking) {
  return std::ranges::count(ranking.standings, Outcome::timed, &Standing::outcome) > 0;
}

}  // namespace

bool suffices(const Ranking& ranking, const Request& request) {
  if (request.mode == Select::heuristic) return has_times(ranking);
  const auto some_fit = [&](Outcome outcome) {
    return std::ranges::any_of(ranking.standings, [&](const Standing& standing) {
      return standing.outcome == outcome && standing.workspace_bytes <= request.workspace_limit;
    });
  };
  return ranking.effort >= request.mode && some_fit(Outcome::timed) &&
         !some_fit(Outcome::over_budget) && !is_in_doubt(ranking.standings);
}

Search::Search(const Site& site, const Roster& roster, Rankings& rankings, const Problem& problem,
               Request request)
    : site_(site),
      roster_(roster),
      rankings_(rankings),
      problem_(problem),
      request_(std::move(request)),
      pin_(request_.pin),
      key_(rankings.key_of(problem, request_)),
      tryout_(
          site, problem, request_, own_,
          [this](const Standing& standing) { own_ = rankings_.amend(key_, standing); },
          [this](const Problem& part, const Request& asked) {
            return Search(site_, roster_, rankings_, part, asked).decide();
          }) {
  if (!request_.may_run) request_.mode = Select::heuristic;
  own_ = rankings.exact(key_, [&](const Ranking& ranking) { return suffices(ranking, request_); });
}

Pick Search::decide() {
  std::optional<Pick> pick;
  if (goes_by_times()) {
    pick = follow_own_ranking();
    if (!pick) pick = follow_near_ranking();
    if (!pick && may_time()) pick = tune_within_memory();
  }
  if (!pick) pick = follow_cost_model();
  pick->is_makeshift |= lacked_room_to_tune_ || tryout_.was_hindered();
  pick->plan->on_picked();
  return std::move(*pick);
}

RankingPtr Search::rank() {
  if (has_own_ranking()) return own_;
  if (may_time()) {
    tune().plan->on_picked();
    return own_;
  }
  Ranking estimates{key_};
  for (Runner& runner : roster_.enter(problem_, pin_)) {
    tryout_.prepare(runner, pin_);
    if (runner.plan) {
      runner.standing.outcome = Outcome::timed;
      runner.standing.seconds = runner.likely_seconds;
    }
    estimates.standings.push_back(std::move(runner.standing));
  }
  sort_standings(estimates.standings);
  return std::make_shared<const Ranking>(std::move(estimates));
}

ExecutablePtr Search::rebuild(const Standing& standing) {
  Runner runner = roster_.recall(problem_, standing);
  if (!tryout_.admit(runner, Pin(name_of(standing)))) fail_all(problem_, {runner});
  return runner.plan;
}

void Search::foresee(std::vector<Compilation>& compilations) {
  if (goes_by_times() && (has_own_ranking() || near_ranking())) return;
  std::vector<Runner> runners = roster_.enter(problem_, pin_);
  if (!goes_by_times() || !may_time()) runners.resize(std::min<std::size_t>(runners.size(), 1));
  if (effort() != Select::exhaustive) remove_long_detours(runners);
  foresee(runners, compilations);
}

void Search::foresee(const std::vector<Runner>& runners, std::vector<Compilation>& compilations) {
  const bool takes_all = request_.mode == Select::exhaustive;
  for (const Runner& runner : runners) {
    if (!runner.is_in()) continue;
    if (!takes_all && !reason_not_to_compile(runner, runners.front().likely_seconds).empty())
      continue;
    try {
      if (runner.config.has_kernels) {
        std::ranges::move(runner.algorithm->compilations(problem_, runner.config),
                          std::back_inserter(compilations));
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): planning it will say why.
    }
    for (std::size_t index = 0; index < runner.config.parts.size(); ++index) {
      Request request = request_;
      request.pin = pin_.for_part(runner.standing.algorithm, index);
      Search(site_, roster_, rankings_, runner.config.parts[index], request).foresee(compilations);
    }
  }
}

RankingPtr Search::near_ranking() {
  if (may_time() && request_.retune == Retune::always) return nullptr;
  const bool is_final = request_.retune == Retune::never;
  return rankings_.nearest(key_, is_final ? infinity : 1, [&](const Ranking& other) {
    return is_final ? has_times(other) : suffices(other, request_);
  });
}

std::optional<Pick> Search::follow_own_ranking() {
  if (!has_own_ranking()) return std::nullopt;
  // A copy, since a check amends the ranking.
  const RankingPtr ranking = own_;
  std::optional<Pick> pick = follow(*ranking, !may_time());
  if (pick) pick->origin = "from its ranking" + pick->origin;
  return pick;
}

std::optional<Pick> Search::follow_near_ranking() {
  const RankingPtr near = near_ranking();
  if (!near) return std::nullopt;
  const bool is_final = request_.retune == Retune::never;
  std::optional<Pick> pick = follow(*near, is_final || !may_time());
  if (!pick) return is_final ? std::optional(follow_cost_model()) : std::nullopt;
  site_.telemetry.add(&Statistics::near_reuses);
  pick->origin =
      fmt::format("from the ranking at {}{}", fmt::join(near->key.sizes, "x"), pick->origin);
  return pick;
}

std::optional<Pick> Search::follow(const Ranking& ranking, bool settles_for_any) {
  const bool is_own = ranking.key == key_;
  double scale = 1;
  for (std::size_t axis = 0; axis < key_.sizes.size() && !is_own; ++axis) {
    scale *= double(key_.sizes[axis] + 1) / double(ranking.key.sizes[axis] + 1);
  }
  double unusable_seconds = infinity;
  std::string too_large;
  for (const Standing& standing : ranking.standings) {
    if (standing.outcome != Outcome::timed) continue;
    if (!settles_for_any && standing.seconds > runner_up_ratio * unusable_seconds) break;
    Runner runner = roster_.recall(problem_, standing);
    if (is_own && standing.parts.empty()) {
      runner.standing.workspace_bytes = standing.workspace_bytes;
      runner.hold_to(request_.workspace_limit);
    }
    if (tryout_.admit(runner, pin_)) {
      runner.standing.outcome = Outcome::timed;
      runner.standing.seconds = standing.seconds * scale;
      return Pick{runner.standing, runner.plan, !is_own, too_large, false, !too_large.empty()};
    }
    if (runner.standing.outcome != Outcome::over_budget) {
      unusable_seconds = std::min(unusable_seconds, standing.seconds);
    } else if (too_large.empty()) {
      too_large = fmt::format(", not {}: {}", name_of(standing), runner.standing.reason);
    }
  }
  return std::nullopt;
}

Pick Search::follow_cost_model() {
  std::vector<Runner> runners = roster_.enter(problem_, pin_);
  for (Runner& runner : runners) {
    if (!tryout_.admit(runner, pin_)) continue;
    runner.standing.outcome = Outcome::timed;
    runner.standing.seconds = runner.likely_seconds;
    return {runner.standing, runner.plan, true, "by the cost model"};
  }
  fail_all(problem_, runners);
}

Pick Search::tune() {
  std::vector<Runner> runners = roster_.enter(problem_, pin_);
  std::vector<Standing> detours;
  if (effort() != Select::exhaustive) detours = remove_long_detours(runners);
  std::vector<Compilation> compilations;
  foresee(runners, compilations);
  compile_all(site_, std::move(compilations));
  for (Runner& runner : runners) {
    const Standing* known = find_standing(own_, runner.standing);
    if (!runner.config.parts.empty()) tryout_.prepare(runner, pin_);
    if (known == nullptr || runner.algorithm == nullptr) continue;
    // A race with more effort starts afresh. One under another limit only fills the gaps.
    const bool keeps_time = own_->effort >= request_.mode && known->outcome == Outcome::timed &&
                            !known->is_disturbed && runner.is_in() &&
                            known->parts == runner.standing.parts;
    if (keeps_time || known->outcome == Outcome::barred) runner.standing = *known;
  }
  RaceResult result = race(site_, problem_, request_, std::move(runners));
  site_.telemetry.add(&Statistics::tunings);
  result.standings.insert(result.standings.end(), detours.begin(), detours.end());
  own_ = rankings_.keep({key_, effort(), std::move(result.standings)});
  result.winner.origin =
      fmt::format("by timing {} of {} candidates",
                  std::ranges::count(own_->standings, Outcome::timed, &Standing::outcome),
                  own_->standings.size());
  if (is_in_doubt(own_->standings)) {
    result.winner.origin += ", for now: the device was busy with other work";
    result.winner.is_makeshift = true;
  }
  return std::move(result.winner);
}

// A model may leave no room for a second set of its tensors. A smaller batch then stands in.
Pick Search::tune_within_memory() {
  try {
    return tune();
  } catch (const OutOfMemory&) {
    if (operand_bytes(problem_) > double(site_.backend.memory_status().total)) throw;
    lacked_room_to_tune_ = true;
  }
  for (std::int64_t batch = key_.sizes.front() / 2; batch > 0; batch /= 2) {
    const Problem smaller = with_batch(problem_, batch);
    RankingPtr ranking;
    try {
      ranking = Search(site_, roster_, rankings_, smaller, request_).rank();
    } catch (const OutOfMemory&) {
      continue;
    }
    std::optional<Pick> pick = follow(*ranking, true);
    if (!pick) break;
    pick->origin = fmt::format("from a batch of {}, for want of memory{}", batch, pick->origin);
    return std::move(*pick);
  }
  return follow_cost_model();
}

}  // namespace faltung
