#include "planner/tune/race.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "planner/select/rankings.hpp"
#include "planner/tune/compiler_pool.hpp"
#include "planner/tune/handover.hpp"
#include "planner/tune/slices.hpp"
#include "planner/tune/small_runs.hpp"
#include "planner/tune/timing.hpp"
#include "runtime/parallel.hpp"

namespace faltung {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();
constexpr std::size_t most_finalists = 6;
constexpr double finalist_ratio = 1.15;
constexpr int most_finals = 3;
// A final is one step, so between a program's calls its runners share this time.
constexpr double sliced_final_seconds = 0.08;
// A candidate whose disturbed time might hide this much of a lead has to be timed again.
constexpr double doubtful_ratio = 1.25;

// A config that fails to plan or to run is out; the race goes on without it.
template <class Step>
void attempt(CandidateState& candidate, const Step& step) {
  try {
    step();
  } catch (const OutOfMemory& error) {
    candidate.drop(Outcome::over_budget, error.what());
  } catch (const Error& error) {
    candidate.drop(Outcome::failed, error.what());
  }
}

}  // namespace

Race::Race(const DeviceContext& context, Problem problem, std::vector<CandidateState> candidates,
           std::vector<CandidateRecord> left_out)
    : context_(context),
      problem_(std::move(problem)),
      candidates_(std::move(candidates)),
      left_out_(std::move(left_out)) {}

RaceResult Race::run(const Request& request) {
  std::optional<RaceResult> result;
  while (!result) {
    request_ = request;
    if (request.handover != nullptr) plan_ahead();
    on_device(context_, problem_, request, [&](const Request& now) {
      request_ = now;
      result = advance();
    });
  }
  return std::move(*result);
}

// The next wave, and those with a time from an earlier race that may reach the final.
void Race::plan_ahead() {
  std::vector<CandidateState*> due = by_time();
  due.resize(std::min(due.size(), most_finalists));
  std::ranges::copy(pruning().next_wave(), std::back_inserter(due));
  std::vector<Compilation> plannings;
  for (CandidateState* candidate : due) {
    if (!candidate->plan)
      plannings.push_back({name_of(candidate->record), [=, this] { plan(*candidate); }});
  }
  compile_all(context_, std::move(plannings));
  for (CandidateState* candidate : due) {
    if (candidate->is_in()) plan(*candidate);
  }
}

std::optional<RaceResult> Race::advance() {
  TestRunner runner(context_, problem_, request_);
  if (request_.busy_stream) context_.backend.synchronize(*request_.busy_stream);
  while (true) {
    while (time_wave(runner)) {
    }
    if (!pruning().next_wave().empty()) return std::nullopt;
    hold_finals(runner);
    const std::vector<CandidateState*> order = by_time();
    if (order.empty()) {
      if (std::ranges::none_of(candidates_, &CandidateState::is_waiting))
        fail_all(problem_, candidates_);
      continue;
    }
    CandidateState& leader = *order.front();
    plan(leader);
    if (leader.plan && !is_checked(leader.record)) attempt(leader, [&] { runner.check(leader); });
    if (leader.plan) return finish(leader);
    // The time to beat is longer now, which gives those that were passed over a chance.
    spent_seconds_ = 0;
  }
}

std::vector<CandidateState*> Race::by_time() {
  std::vector<CandidateState*> order;
  for (CandidateState& candidate : candidates_) {
    if (candidate.record.outcome == Outcome::timed &&
        candidate.record.workspace_bytes <= request_.workspace_limit) {
      order.push_back(&candidate);
    }
  }
  std::ranges::stable_sort(order, {},
                           [](const CandidateState* one) { return one->record.seconds; });
  return order;
}

PruningPolicy Race::pruning() {
  const std::vector<CandidateState*> order = by_time();
  return {request_, candidates_, context_.backend.bytes_per_second(),
          order.empty() ? never : order.front()->record.seconds, spent_seconds_};
}

void Race::plan(CandidateState& candidate) {
  const bool is_new = !candidate.plan;
  if (is_new) attempt(candidate, [&] { candidate.make_plan(problem_); });
  candidate.hold_to(request_.workspace_limit);
  if (is_new && candidate.is_waiting() && request_.mode != Select::exhaustive &&
      candidates_.size() > 1) {
    candidate.small_runs =
        plan_small_runs(candidate, problem_, context_.backend, request_.workspace_limit);
  }
}

bool Race::time_wave(TestRunner& runner) {
  std::vector<CandidateState*> wave = pruning().next_wave();
  const bool may_plan = request_.handover == nullptr;
  if (!may_plan) std::erase_if(wave, [](const CandidateState* one) { return !one->plan; });
  if (wave.empty()) return false;
  if (may_plan) runner.yield_during([&] { plan_wave(wave); });
  time_planned(wave, runner);
  return true;
}

void Race::plan_wave(const std::vector<CandidateState*>& wave) {
  // Planning is mostly compiling, so it gains from threads. But a plan that runs on the host's
  // threads would be made for just one of them inside a parallel region.
  if (context_.backend.threads() == 1)
    return for_each_in_parallel(wave.size(), [&](std::size_t index) { plan(*wave[index]); });
  for (CandidateState* candidate : wave) plan(*candidate);
}

void Race::time_planned(const std::vector<CandidateState*>& wave, TestRunner& runner) {
  for (CandidateState* candidate : wave) {
    context_.stop_if_asked();
    const PruningPolicy now = pruning();
    if (!candidate->plan || !now.reason_to_skip(*candidate).empty()) continue;
    const double start = context_.backend.now();
    attempt(*candidate, [&] {
      if (const auto runs = std::exchange(candidate->small_runs, {}); !runs.empty()) {
        candidate->extrapolated_seconds =
            extrapolate(runs, runner, context_.backend, now.best_seconds);
        if (!now.reason_to_skip(*candidate).empty()) return;
      }
      const Timing timing =
          race_time(context_.backend, runner.work_of(*candidate->plan, request_.prepares_filter),
                    now.best_seconds);
      candidate->record.seconds = timing.seconds;
      if (timing.at_best < timing.seconds) disturbed_[candidate] = timing.at_best;
      candidate->record.outcome = Outcome::timed;
      context_.telemetry.add(&Statistics::candidates_timed);
    });
    spent_seconds_ += context_.backend.now() - start;
    pause_if_due(context_, request_);
  }
}

// Close times from different moments say more about the moments, so the leaders run in turns.
void Race::hold_finals(TestRunner& runner) {
  for (int held = 0; held < most_finals; ++held) {
    std::vector<CandidateState*> finalists = by_time();
    if (finalists.empty() || finalled_.contains(finalists.front())) return;
    const double best = finalists.front()->record.seconds;
    finalists.resize(std::min(finalists.size(), most_finalists));
    std::erase_if(finalists,
                  [&](CandidateState* one) { return one->record.seconds > finalist_ratio * best; });
    std::vector<Work> works;
    for (CandidateState* candidate : finalists) {
      plan(*candidate);
      if (!candidate->plan) return;
      attempt(*candidate,
              [&] { works.push_back(runner.work_of(*candidate->plan, request_.prepares_filter)); });
      if (!candidate->plan) return;
    }
    const double seconds_each =
        request_.slices == nullptr ? never : sliced_final_seconds / double(works.size());
    const std::vector<Timing> timings = time_in_turns(context_.backend, works, best, seconds_each);
    // A disturbed final says less than the times before it.
    const auto is_disturbed = [](const Timing& one) { return one.at_best < one.seconds; };
    for (std::size_t at = 0; at < timings.size() && std::ranges::none_of(timings, is_disturbed);
         ++at) {
      finalists[at]->record.seconds = timings[at].seconds;
      disturbed_.erase(finalists[at]);
    }
    finalled_.insert(finalists.begin(), finalists.end());
    pause_if_due(context_, request_);
  }
}

// The leader's own time counts too, since the others may have been passed over for its sake.
bool Race::casts_doubt(const CandidateState& candidate, const CandidateState& leader) const {
  const auto found = disturbed_.find(&candidate);
  return found != disturbed_.end() && found->second * doubtful_ratio < leader.record.seconds;
}

RaceResult Race::finish(const CandidateState& leader) {
  RaceResult result{{}, {leader.record, leader.plan}};
  const PruningPolicy end = pruning();
  for (CandidateState& candidate : candidates_) {
    // If one is hopeless as well as too large, more memory is no cause to race again.
    if (candidate.record.outcome == Outcome::over_budget &&
        !end.reason_it_cannot_win(candidate).empty()) {
      candidate.record.outcome = Outcome::untimed;
    }
    result.winner.is_provisional |= candidate.ran_short_under(request_.workspace_limit);
    CandidateRecord& record = result.candidates.emplace_back(candidate.record);
    record.is_disturbed = record.outcome == Outcome::timed && casts_doubt(candidate, leader);
    if (!candidate.is_waiting()) continue;
    record.reason = end.reason_to_skip(candidate);
    if (record.reason.empty()) record.reason = "not timed: it seemed hopeless";
  }
  sort_candidates(result.candidates);
  result.candidates.insert(result.candidates.end(), left_out_.begin(), left_out_.end());
  return result;
}

}  // namespace faltung
