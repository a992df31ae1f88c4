#include "planner/select/search.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "planner/select/layer.hpp"
#include "planner/tune/compiler_pool.hpp"
#include "planner/tune/pruning_policy.hpp"
#include "planner/tune/slices.hpp"
#include "problem/operands.hpp"

namespace faltung {
namespace {

// When a ranking's pick does not apply, a runner-up this close serves instead of a tuning.
constexpr double runner_up_ratio = 1.25;
// A config that is this far from the device's peak is no likely winner, and is slow to try.
constexpr double first_round_ratio = 12;
constexpr double first_round_slack = 300e-6;

bool has_times(const Ranking& ranking) {
  return std::ranges::count(ranking.candidates, Outcome::timed, &CandidateRecord::outcome) > 0;
}

}  // namespace

Search::Search(const DeviceContext& context, const CandidateSource& source, Rankings& rankings,
               const Problem& problem, Request request)
    : context_(context),
      source_(source),
      rankings_(rankings),
      problem_(problem),
      request_(std::move(request)),
      pin_(request_.pin),
      key_(rankings.key_of(problem, request_)),
      evaluator_(
          context, problem, request_, own_,
          [this](const CandidateRecord& record) { own_ = rankings_.amend(key_, record); },
          std::bind_front(&Search::solve_part, this)) {
  if (!request_.may_run) request_.mode = Select::heuristic;
  own_ = rankings.exact(key_, request_, [&](const Ranking& ranking) { return suffices(ranking); });
}

Pick Search::decide() {
  std::optional<Pick> pick;
  if (goes_by_times()) {
    pick = follow_own_ranking();
    if (!pick && !request_.is_first_round) pick = follow_near_ranking();
    if (!pick && may_time()) pick = tune_within_memory();
  }
  if (!pick) pick = follow_cost_model();
  pick->is_provisional |= lacked_room_to_tune_ || evaluator_.was_hindered();
  pick->plan->on_picked();
  return std::move(*pick);
}

std::optional<Pick> Search::recall() {
  const auto is_finished = [](const Ranking& one) { return one.effort > Select::heuristic; };
  const RankingPtr own = own_;
  std::optional<Pick> pick = own && is_finished(*own) ? recall_from(own) : std::nullopt;
  if (pick) return pick;
  const RankingPtr finished = rankings_.near(key_, problem_, request_, [&](const Ranking& one) {
    return is_finished(one) && has_times(one);
  });
  pick = recall_from(finished);
  if (!pick && own && !is_finished(*own)) pick = recall_from(own);
  return pick || finished ? pick : recall_from(near_ranking());
}

std::optional<Pick> Search::recall_from(const RankingPtr& ranking) {
  if (!ranking || !has_times(*ranking)) return std::nullopt;
  is_recalling_ = has_met_ranking_ = true;
  std::optional<Pick> pick = follow(*ranking, true);
  is_recalling_ = false;
  if (!pick) return std::nullopt;
  pick->origin = origin_in(*ranking) + pick->origin;
  pick->is_untuned = ranking->effort == Select::heuristic;
  pick->is_provisional = !is_complete(*ranking, Select::tune) || evaluator_.was_hindered();
  pick->plan->on_picked();
  if (ranking->key != key_) context_.telemetry.add(&Statistics::near_reuses);
  return pick;
}

// Where planning is slow, so is asking for the offers that the cost model ranks.
Pick Search::solve_part(const Problem& part, const Request& request) {
  Search search(context_, source_, rankings_, part, request);
  if (!is_recalling_ || !context_.backend.plans_in_background()) return search.decide();
  std::optional<Pick> pick = search.recall();
  if (!pick) throw Error("its part has no plan ready: " + search.obstacle());
  return std::move(*pick);
}

RankingPtr Search::rank() {
  if (has_own_ranking()) return own_;
  if (may_time()) {
    tune().plan->on_picked();
    return own_;
  }
  Ranking estimates{key_};
  for (CandidateState& candidate : source_.enter(problem_, pin_)) {
    evaluator_.prepare(candidate, pin_);
    if (candidate.plan) {
      candidate.record.outcome = Outcome::timed;
      candidate.record.seconds = candidate.likely_seconds;
    }
    estimates.candidates.push_back(std::move(candidate.record));
  }
  sort_candidates(estimates.candidates);
  return std::make_shared<const Ranking>(std::move(estimates));
}

ExecutablePtr Search::rebuild(const CandidateRecord& record) {
  CandidateState candidate = source_.recall(problem_, record);
  if (!evaluator_.admit(candidate, Pin(name_of(record)))) fail_all(problem_, {candidate});
  return candidate.plan;
}

void Search::foresee(std::vector<Compilation>& compilations) {
  if (goes_by_times() && (has_own_ranking() || near_ranking())) return;
  std::vector<CandidateState> candidates = source_.enter(problem_, pin_);
  if (!goes_by_times() || !may_time())
    candidates.resize(std::min<std::size_t>(candidates.size(), 1));
  if (effort() != Select::exhaustive) remove_long_detours(candidates);
  foresee(candidates, compilations);
}

void Search::foresee(const std::vector<CandidateState>& candidates,
                     std::vector<Compilation>& compilations) {
  const bool takes_all = request_.mode == Select::exhaustive;
  for (const CandidateState& candidate : candidates) {
    if (!candidate.is_in()) continue;
    if (!takes_all && !reason_not_to_compile(candidate, candidates.front().likely_seconds).empty())
      continue;
    try {
      if (candidate.config.has_kernels) {
        std::ranges::move(candidate.algorithm->compilations(problem_, candidate.config),
                          std::back_inserter(compilations));
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): planning it will say why.
    }
    for (std::size_t index = 0; index < candidate.config.parts.size(); ++index) {
      Request request = request_;
      request.pin = pin_.for_part(candidate.record.algorithm, index);
      Search(context_, source_, rankings_, candidate.config.parts[index], request)
          .foresee(compilations);
    }
  }
}

bool Search::suffices(const Ranking& ranking) const {
  if (request_.mode != Select::heuristic) return is_complete(ranking, request_.mode);
  // A first round's pick serves only until the race.
  return has_times(ranking) && (request_.is_deferred || ranking.effort > Select::heuristic);
}

bool Search::is_complete(const Ranking& ranking, Select mode) const {
  const auto some_fit = [&](Outcome outcome) {
    return std::ranges::any_of(ranking.candidates, [&](const CandidateRecord& record) {
      return record.outcome == outcome && record.workspace_bytes <= request_.workspace_limit;
    });
  };
  return ranking.effort >= mode && some_fit(Outcome::timed) && !some_fit(Outcome::over_budget) &&
         !is_in_doubt(ranking.candidates) &&
         (!request_.pin.empty() || rankings_.covers_all_algorithms(ranking));
}

RankingPtr Search::near_ranking() {
  if (may_time() && request_.retune == Retune::always) return nullptr;
  return rankings_.near(key_, problem_, request_, [&](const Ranking& other) {
    return request_.retune == Retune::never ? has_times(other) : suffices(other);
  });
}

std::string Search::origin_in(const Ranking& ranking) const {
  if (ranking.key == key_) return "from its ranking";
  return fmt::format("from the ranking at {}", fmt::join(ranking.key.sizes, "x"));
}

std::optional<Pick> Search::follow_own_ranking() {
  if (!has_own_ranking()) return std::nullopt;
  // A copy, since a check amends the ranking.
  const RankingPtr ranking = own_;
  std::optional<Pick> pick = follow(*ranking, !may_time());
  if (pick) pick->origin = origin_in(*ranking) + pick->origin;
  return pick;
}

std::optional<Pick> Search::follow_near_ranking() {
  const RankingPtr near = near_ranking();
  if (!near) return std::nullopt;
  const bool is_final = request_.retune == Retune::never;
  std::optional<Pick> pick = follow(*near, is_final || !may_time());
  if (!pick) return is_final ? std::optional(follow_cost_model()) : std::nullopt;
  context_.telemetry.add(&Statistics::near_reuses);
  pick->origin = origin_in(*near) + pick->origin;
  return pick;
}

bool Search::admit_as_ranked(CandidateState& candidate, const CandidateRecord& record) {
  const bool has_passed = request_.is_deferred && is_checked(record);
  const RankingPtr checked = has_passed && candidate.config.has_kernels
                                 ? rankings_.checked_configs(key_, request_)
                                 : nullptr;
  // The layer's list knows of more kernels, and of failures.
  const CandidateRecord* listed = find_candidate(checked, record);
  const CandidateRecord& passed = listed == nullptr ? record : *listed;
  const bool is_admitted =
      evaluator_.admit(candidate, pin_, has_passed && is_checked(passed) ? &passed : nullptr);
  rankings_.add_checked(key_, candidate.record);
  return is_admitted;
}

std::optional<Pick> Search::follow(const Ranking& ranking, bool settles_for_any) {
  const bool is_own = ranking.key == key_;
  double scale = 1;
  for (std::size_t axis = 0; axis < key_.sizes.size() && !is_own; ++axis) {
    scale *= double(key_.sizes[axis] + 1) / double(ranking.key.sizes[axis] + 1);
  }
  double unusable_seconds = infinity;
  std::string too_large;
  for (const CandidateRecord& record : ranking.candidates) {
    if (record.outcome != Outcome::timed) continue;
    if (!settles_for_any && record.seconds > runner_up_ratio * unusable_seconds) break;
    // A check on another size is not stored, so no call could go by it.
    const bool needs_verdict =
        request_.is_deferred && request_.retune != Retune::never && !(is_own && request_.may_run);
    if (needs_verdict && !is_checked(record)) {
      unusable_seconds = std::min(unusable_seconds, record.seconds);
      continue;
    }
    CandidateState candidate = source_.recall(problem_, record);
    if (is_own && record.parts.empty()) {
      candidate.record.workspace_bytes = record.workspace_bytes;
      candidate.hold_to(request_.workspace_limit);
    }
    if (admit_as_ranked(candidate, record)) {
      candidate.record.outcome = Outcome::timed;
      candidate.record.seconds = record.seconds * scale;
      return Pick{candidate.record, candidate.plan, !is_own, too_large, false, !too_large.empty()};
    }
    if (obstacle_.empty() && ranking.effort > Select::heuristic)
      obstacle_ = fmt::format("{}: {}", name_of(record), candidate.record.reason);
    if (candidate.record.outcome != Outcome::over_budget) {
      unusable_seconds = std::min(unusable_seconds, record.seconds);
    } else if (too_large.empty()) {
      too_large = fmt::format(", not {}: {}", name_of(record), candidate.record.reason);
    }
  }
  return std::nullopt;
}

Pick Search::follow_cost_model() {
  std::vector<CandidateState> candidates = source_.enter(problem_, pin_);
  for (CandidateState& candidate : candidates) {
    if (!evaluator_.admit(candidate, pin_)) continue;
    candidate.record.outcome = Outcome::timed;
    candidate.record.seconds = candidate.likely_seconds;
    return {candidate.record, candidate.plan, true, "by the cost model"};
  }
  fail_all(problem_, candidates);
}

// A host runs the vendor's choice already, and asking the vendor for more would slow its planning.
CandidateState Search::likeliest_winner() {
  std::vector<CandidateState> candidates = source_.enter(problem_, pin_, !request_.host);
  const std::string shipped = rankings_.shipped().winner_for(problem_);
  if (candidates.front().algorithm != nullptr && !candidates.front().algorithm->is_vendors()) {
    std::ranges::stable_partition(
        candidates, [&](const CandidateState& one) { return name_of(one.record) == shipped; });
  }
  const double longest =
      first_round_slack + first_round_ratio * least_seconds_of(problem_, context_.backend);
  for (CandidateState& candidate : candidates) {
    const CandidateRecord* known = find_candidate(own_, candidate.record);
    if (candidate.is_in() && candidate.likely_seconds < longest &&
        (known == nullptr || known->outcome != Outcome::barred)) {
      return std::move(candidate);
    }
  }
  throw Error("no candidate is likely to win");
}

std::unique_ptr<Race> Search::enter_first_round() {
  std::vector entered{likeliest_winner()};
  std::vector<Compilation> compilations;
  if (entered.front().config.parts.empty()) foresee(entered, compilations);
  compile_all(context_, std::move(compilations));
  evaluator_.prepare(entered.front(), pin_);
  std::vector<CandidateRecord> barred;
  if (own_) {
    std::ranges::copy_if(own_->candidates, std::back_inserter(barred),
                         [](const CandidateRecord& one) { return one.outcome == Outcome::barred; });
  }
  return std::make_unique<Race>(context_, problem_, std::move(entered), std::move(barred));
}

std::unique_ptr<Race> Search::enter_race() {
  if (request_.is_first_round) return enter_first_round();
  std::vector<CandidateState> candidates = source_.enter(problem_, pin_);
  std::vector<CandidateRecord> detours;
  if (effort() != Select::exhaustive) detours = remove_long_detours(candidates);
  std::vector<Compilation> compilations;
  foresee(candidates, compilations);
  compile_all(context_, std::move(compilations));
  for (CandidateState& candidate : candidates) {
    const CandidateRecord* known = find_candidate(own_, candidate.record);
    if (!candidate.config.parts.empty()) evaluator_.prepare(candidate, pin_);
    if (known == nullptr || candidate.algorithm == nullptr) continue;
    // A race with more effort starts afresh. One under another limit only fills the gaps.
    const bool keeps_time = own_->effort >= request_.mode && known->outcome == Outcome::timed &&
                            !known->is_disturbed && candidate.is_in() &&
                            known->parts == candidate.record.parts;
    if (keeps_time || known->outcome == Outcome::barred) candidate.record = *known;
  }
  return std::make_unique<Race>(context_, problem_, std::move(candidates), std::move(detours));
}

Pick Search::tune() {
  RaceProgress unsliced;
  auto& [race, winner] = request_.slices == nullptr ? unsliced : request_.slices->progress_of(key_);
  // A ranking in doubt would otherwise have each slice begin its race again.
  if (winner && winner->record.workspace_bytes <= request_.workspace_limit) return *winner;
  if (!race) race = enter_race();
  RaceResult result = race->run(request_);
  race = nullptr;
  context_.telemetry.add(&Statistics::tunings);
  own_ = rankings_.keep({key_, effort(), std::move(result.candidates)});
  result.winner.origin =
      fmt::format("by timing {} of {} candidates",
                  std::ranges::count(own_->candidates, Outcome::timed, &CandidateRecord::outcome),
                  own_->candidates.size());
  if (is_in_doubt(own_->candidates)) {
    result.winner.origin += ", for now: the device was busy with other work";
    result.winner.is_provisional = true;
  }
  winner = result.winner;
  pause_if_due(context_, request_);
  return std::move(result.winner);
}

// A model may leave no room for a second set of its tensors. A smaller batch then stands in.
Pick Search::tune_within_memory() {
  try {
    return tune();
  } catch (const OutOfMemory&) {
    if (operand_bytes(problem_) > double(context_.backend.memory_status().total)) throw;
    lacked_room_to_tune_ = true;
  }
  for (std::int64_t batch = key_.sizes.front() / 2; batch > 0; batch /= 2) {
    const Problem smaller = with_batch(problem_, batch);
    RankingPtr ranking;
    try {
      ranking = Search(context_, source_, rankings_, smaller, request_).rank();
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
