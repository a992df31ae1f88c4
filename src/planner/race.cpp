#include "planner/race.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <set>

#include "planner/examiner.hpp"
#include "planner/rankings.hpp"
#include "planner/timing.hpp"
#include "runtime/parallel.hpp"

namespace faltung {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();
// A candidate whose optimistic estimate is this many times the best time is not run.
constexpr double hopeless_ratio = 2;
// An algorithm lists its best first, so this many in a row this far behind speak for the rest.
constexpr int most_laggards = 5;
constexpr double laggard_ratio = 4;
// The first wave is small, to get a time that spares compiling hopeless ones in the second.
constexpr std::size_t first_wave = 8;
constexpr double first_wave_ratio = 4;
constexpr std::size_t most_finalists = 4;
constexpr double finalist_ratio = 1.15;
constexpr int most_finals = 3;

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
        if (std::ranges::none_of(runners_, is_waiting)) fail_all(problem_, runners_);
        continue;
      }
      Runner& leader = *order.front();
      plan(leader);
      if (leader.plan && !leader.standing.checked)
        attempt(leader, [&] { examiner_.check(leader); });
      if (leader.plan) return finish(leader);
      // The time to beat is longer now, which gives those that were passed over a chance.
      spent_seconds_ = 0;
    }
  }

 private:
  static bool is_waiting(const Runner& runner) {
    return runner.standing.outcome == Outcome::untimed;
  }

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

  double best_seconds() {
    const std::vector<Runner*> order = by_time();
    return order.empty() ? never : order.front()->standing.seconds;
  }

  // A config that fails to plan or to run is out; the race goes on without it.
  template <class Step>
  void attempt(Runner& runner, const Step& step) {
    try {
      step();
    } catch (const OutOfMemory& error) {
      runner.drop(Outcome::over_budget, error.what());
      ran_short_ = true;
    } catch (const Error& error) {
      runner.drop(Outcome::failed, error.what());
    }
  }

  void plan(Runner& runner) {
    if (!runner.plan) attempt(runner, [&] { runner.make_plan(problem_); });
    runner.hold_to(request_.workspace_limit);
  }

  // Both are empty if it deserves a run.
  std::string reason_to_despair(const Runner& runner, double best) const {
    if (request_.mode == Select::exhaustive) return "";
    if (const double ratio = runner.config.least_seconds / best; ratio > hopeless_ratio) {
      return fmt::format("not timed: estimated at {:.0f} times the pick or more", ratio);
    }
    const double filling =
        double(runner.standing.workspace_bytes) / site_.backend.bytes_per_second();
    if (filling > hopeless_ratio * best + 100e-6) {
      return fmt::format("not timed: filling its {} bytes of workspace outlasts the pick",
                         runner.standing.workspace_bytes);
    }
    return "";
  }

  std::string reason_to_skip(const Runner& runner, double best) const {
    if (request_.mode == Select::exhaustive || best == never) return "";
    if (std::string reason = reason_to_despair(runner, best); !reason.empty()) return reason;
    int laggards = 0;
    bool is_first_of_its_precision = true;
    for (const Runner& other : runners_) {
      if (other.standing.outcome != Outcome::timed ||
          other.standing.half_accumulation != runner.standing.half_accumulation) {
        continue;
      }
      is_first_of_its_precision = false;
      if (other.algorithm != runner.algorithm || &other > &runner) continue;
      laggards = other.standing.seconds > laggard_ratio * best ? laggards + 1 : 0;
    }
    if (laggards >= most_laggards) return "not timed: the configs before it were all far behind";
    const bool is_late = spent_seconds_ >= request_.tuning_seconds && !is_first_of_its_precision;
    return is_late ? "not timed: the time for tuning ran out" : "";
  }

  std::vector<Runner*> next_wave() {
    const double best = best_seconds();
    const bool is_first = best == never && request_.mode != Select::exhaustive;
    std::vector<Runner*> wave;
    for (Runner& runner : runners_) {
      if (!is_waiting(runner) || !reason_to_skip(runner, best).empty()) continue;
      if (is_first && !wave.empty() &&
          (wave.size() == first_wave ||
           runner.likely_seconds > first_wave_ratio * wave.front()->likely_seconds)) {
        break;
      }
      wave.push_back(&runner);
    }
    return wave;
  }

  bool time_wave() {
    const std::vector<Runner*> wave = next_wave();
    // Planning is mostly compiling, so it gains from threads.
    for_each_in_parallel(wave.size(), [&](std::size_t index) { plan(*wave[index]); });
    for (Runner* runner : wave) {
      const double best = best_seconds();
      if (!runner->plan || !reason_to_skip(*runner, best).empty()) continue;
      const double start = site_.backend.now();
      attempt(*runner, [&] {
        runner->standing.seconds = race_time(site_.backend, examiner_.work_of(*runner->plan), best);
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
        attempt(*runner, [&] { works.push_back(examiner_.work_of(*runner->plan)); });
        if (!runner->plan) return;
      }
      const std::vector<double> seconds = time_in_turns(site_.backend, works, best);
      for (std::size_t at = 0; at < seconds.size(); ++at)
        finalists[at]->standing.seconds = seconds[at];
      finalled_.insert(finalists.begin(), finalists.end());
    }
  }

  RaceResult finish(const Runner& leader) {
    RaceResult result{{}, {leader.standing, leader.plan}};
    result.winner.is_makeshift = ran_short_;
    for (const Runner& runner : runners_) {
      Standing& standing = result.standings.emplace_back(runner.standing);
      if (is_waiting(runner)) {
        standing.reason = reason_to_skip(runner, leader.standing.seconds);
        if (standing.reason.empty()) standing.reason = "not timed: it seemed hopeless";
      }
      if (standing.outcome != Outcome::over_budget) continue;
      // If it is hopeless as well as too large, a larger limit is no cause to race again.
      if (std::string reason = reason_to_despair(runner, leader.standing.seconds);
          !reason.empty()) {
        standing.outcome = Outcome::untimed;
        standing.reason = std::move(reason);
      }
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
  double spent_seconds_ = 0;
  std::atomic<bool> ran_short_ = false;
};

}  // namespace

RaceResult race(const Site& site, const Problem& problem, const Request& request,
                std::vector<Runner> runners) {
  return Race(site, problem, request, std::move(runners)).run();
}

}  // namespace faltung
