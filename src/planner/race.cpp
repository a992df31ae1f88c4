#include "planner/race.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "planner/examiner.hpp"
#include "planner/rankings.hpp"
#include "planner/timing.hpp"
#include "planner/triage.hpp"
#include "runtime/parallel.hpp"

namespace faltung {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();
constexpr std::size_t most_finalists = 6;
constexpr double finalist_ratio = 1.15;
constexpr int most_finals = 3;
// A candidate whose disturbed time might hide this much of a lead has to be timed again.
constexpr double doubtful_ratio = 1.25;

class Race {
 public:
  Race(const Site& site, const Problem& problem, const Request& request,
       std::vector<Runner> runners)
      : site_(site),
        problem_(problem),
        request_(request),
        examiner_(site, problem),
        runners_(std::move(runners)) {}

  RaceResult run() {
    if (request_.busy_stream) site_.backend.synchronize(*request_.busy_stream);
    while (true) {
      while (time_wave()) {
      }
      hold_finals();
      const std::vector<Runner*> order = by_time();
      if (order.empty()) {
        if (std::ranges::none_of(runners_, &Runner::is_waiting)) fail_all(problem_, runners_);
        continue;
      }
      Runner& leader = *order.front();
      plan(leader);
      if (leader.plan && !is_checked(leader.standing))
        attempt(leader, [&] { examiner_.check(leader); });
      if (leader.plan) return finish(leader);
      // The time to beat is longer now, which gives those that were passed over a chance.
      spent_seconds_ = 0;
    }
  }

 private:
  // Those with a time that fit the limit.
  std::vector<Runner*> by_time() {
    std::vector<Runner*> order;
    for (Runner& runner : runners_) {
      if (runner.standing.outcome == Outcome::timed &&
          runner.standing.workspace_bytes <= request_.workspace_limit) {
        order.push_back(&runner);
      }
    }
    std::ranges::stable_sort(order, {}, [](const Runner* one) { return one->standing.seconds; });
    return order;
  }

  Triage triage() {
    const std::vector<Runner*> order = by_time();
    return {request_, runners_, site_.backend.bytes_per_second(),
            order.empty() ? never : order.front()->standing.seconds, spent_seconds_};
  }

  // A config that fails to plan or to run is out; the race goes on without it.
  template <class Step>
  void attempt(Runner& runner, const Step& step) {
    try {
      step();
    } catch (const OutOfMemory& error) {
      runner.drop(Outcome::over_budget, error.what());
    } catch (const Error& error) {
      runner.drop(Outcome::failed, error.what());
    }
  }

  void plan(Runner& runner) {
    if (!runner.plan) attempt(runner, [&] { runner.make_plan(problem_); });
    runner.hold_to(request_.workspace_limit);
  }

  Work work_of(const Runner& runner) {
    return examiner_.work_of(*runner.plan, request_.prepares_filter);
  }

  bool time_wave() {
    const std::vector<Runner*> wave = triage().next_wave();
    // Planning is mostly compiling, so it gains from threads.
    for_each_in_parallel(wave.size(), [&](std::size_t index) { plan(*wave[index]); });
    for (Runner* runner : wave) {
      site_.stop_if_asked();
      const Triage now = triage();
      if (!runner->plan || !now.reason_to_skip(*runner).empty()) continue;
      const double start = site_.backend.now();
      attempt(*runner, [&] {
        const Timing timing = race_time(site_.backend, work_of(*runner), now.best_seconds);
        runner->standing.seconds = timing.seconds;
        if (timing.at_best < timing.seconds) disturbed_[runner] = timing.at_best;
        runner->standing.outcome = Outcome::timed;
        site_.telemetry.add(&Statistics::candidates_timed);
      });
      spent_seconds_ += site_.backend.now() - start;
    }
    return !wave.empty();
  }

  // Close times from different moments say more about the moments, so the leaders run in turns.
  void hold_finals() {
    for (int held = 0; held < most_finals; ++held) {
      std::vector<Runner*> finalists = by_time();
      if (finalists.empty() || finalled_.contains(finalists.front())) return;
      const double best = finalists.front()->standing.seconds;
      finalists.resize(std::min(finalists.size(), most_finalists));
      std::erase_if(finalists,
                    [&](Runner* one) { return one->standing.seconds > finalist_ratio * best; });
      std::vector<Work> works;
      for (Runner* runner : finalists) {
        plan(*runner);
        if (!runner->plan) return;
        attempt(*runner, [&] { works.push_back(work_of(*runner)); });
        if (!runner->plan) return;
      }
      const std::vector<Timing> timings = time_in_turns(site_.backend, works, best);
      // A disturbed final says less than the times before it.
      const auto is_disturbed = [](const Timing& one) { return one.at_best < one.seconds; };
      for (std::size_t at = 0; at < timings.size() && std::ranges::none_of(timings, is_disturbed);
           ++at) {
        finalists[at]->standing.seconds = timings[at].seconds;
        disturbed_.erase(finalists[at]);
      }
      finalled_.insert(finalists.begin(), finalists.end());
    }
  }

  // The leader's own time counts too, since the others may have been passed over for its sake.
  bool casts_doubt(const Runner& runner, const Runner& leader) const {
    const auto found = disturbed_.find(&runner);
    return found != disturbed_.end() && found->second * doubtful_ratio < leader.standing.seconds;
  }

  RaceResult finish(const Runner& leader) {
    RaceResult result{{}, {leader.standing, leader.plan}};
    const Triage end = triage();
    for (Runner& runner : runners_) {
      // If one is hopeless as well as too large, more memory is no cause to race again.
      if (runner.standing.outcome == Outcome::over_budget &&
          !end.reason_to_despair(runner).empty()) {
        runner.standing.outcome = Outcome::untimed;
      }
      result.winner.is_makeshift |= runner.ran_short_under(request_.workspace_limit);
      Standing& standing = result.standings.emplace_back(runner.standing);
      standing.is_disturbed = standing.outcome == Outcome::timed && casts_doubt(runner, leader);
      if (!runner.is_waiting()) continue;
      standing.reason = end.reason_to_skip(runner);
      if (standing.reason.empty()) standing.reason = "not timed: it seemed hopeless";
    }
    sort_standings(result.standings);
    return result;
  }

  const Site& site_;
  const Problem& problem_;
  const Request& request_;
  Examiner examiner_;
  std::vector<Runner> runners_;
  std::set<const Runner*> finalled_;
  // What their times may be at best.
  std::map<const Runner*, double> disturbed_;
  double spent_seconds_ = 0;
};

}  // namespace

RaceResult race(const Site& site, const Problem& problem, const Request& request,
                std::vector<Runner> runners) {
  return Race(site, problem, request, std::move(runners)).run();
}

}  // namespace faltung
