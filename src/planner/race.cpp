#include "planner/race.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "planner/checker.hpp"
#include "planner/timing.hpp"
#include "runtime/parallel.hpp"

namespace faltung {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();
// A candidate whose optimistic estimate is this many times the best time is not run.
constexpr double hopeless_ratio = 3;
// Apart from the small seeds that people give to Plan::verify, so that it sees other data.
constexpr std::uint64_t trial_seed = 0x7ace5eed;

struct Runner {
  Entry entry;
  ExecutablePtr plan = nullptr;

  double seconds() const { return entry.candidate.seconds.value_or(never); }
  bool is_waiting() const { return plan && !entry.candidate.seconds; }

  void drop(std::string reason) {
    entry.candidate.reason = std::move(reason);
    entry.candidate.seconds.reset();
    plan = nullptr;
  }

  // A config that fails to plan or to run is out; the race goes on without it.
  template <class Step>
  void attempt(const Step& step) {
    try {
      step();
    } catch (const Error& error) {
      drop(error.what());
    }
  }
};

class Race {
 public:
  Race(Backend& backend, const Problem& problem, std::vector<Entry> entries)
      : backend_(backend),
        trial_(backend, problem, trial_seed),
        checker_(trial_, winner_check, trial_seed),
        workspace_(backend) {
    for (Entry& entry : entries) runners_.push_back({std::move(entry)});
    std::ranges::stable_sort(
        runners_, {}, [](const Runner& runner) { return runner.entry.config.estimated_seconds; });
  }

  Ranking run() {
    // Planning is mostly compiling, so it gains from threads.
    for_each_in_parallel(runners_.size(), [&](std::size_t index) { plan(runners_[index]); });
    while (true) {
      // After a failed check the time to beat is longer, which may give skipped runners a chance.
      time_promising_runners();
      Runner& leader = fastest();
      if (!leader.plan) fail();
      check(leader);
      if (leader.plan) return finish();
    }
  }

 private:
  Runner& fastest() { return *std::ranges::min_element(runners_, {}, &Runner::seconds); }

  void plan(Runner& runner) const {
    Entry& entry = runner.entry;
    if (entry.algorithm == nullptr || !entry.candidate.reason.empty()) return;
    runner.attempt([&] {
      runner.plan = entry.algorithm->plan(trial_.problem(), entry.config, entry.parts);
      entry.candidate.workspace_bytes = runner.plan->workspace_bytes();
    });
  }

  void* workspace_for(const Runner& runner) {
    workspace_.grow_to(runner.plan->workspace_bytes());
    return workspace_.data();
  }

  void time_promising_runners() {
    for (Runner& runner : runners_) {
      const double best = fastest().seconds();
      if (!runner.is_waiting() || runner.entry.config.estimated_seconds > hopeless_ratio * best) {
        continue;
      }
      runner.attempt([&] {
        runner.entry.candidate.seconds =
            race_time(backend_, *runner.plan, trial_.tensors(), workspace_for(runner), best);
      });
    }
  }

  void check(Runner& runner) {
    runner.attempt([&] {
      const Verdict verdict = checker_.check(*runner.plan, workspace_for(runner));
      if (!verdict.passed) runner.drop("failed the check: " + verdict.reason);
    });
  }

  [[noreturn]] void fail() const {
    std::string message = "no algorithm could run " + to_string(trial_.problem());
    for (const Runner& runner : runners_) {
      const Candidate& candidate = runner.entry.candidate;
      message +=
          fmt::format("\n  {} {}: {}", candidate.algorithm, candidate.config, candidate.reason);
    }
    throw Error(message);
  }

  Ranking finish() {
    std::ranges::stable_sort(runners_, {}, &Runner::seconds);
    Ranking ranking{{}, runners_.front().plan};
    for (Runner& runner : runners_) {
      if (runner.is_waiting()) {
        runner.drop(fmt::format("not timed: estimated at {:.0f} times the pick or more",
                                runner.entry.config.estimated_seconds /
                                    ranking.entries.front().candidate.seconds.value_or(never)));
      }
      ranking.entries.push_back(std::move(runner.entry));
    }
    return ranking;
  }

  Backend& backend_;
  Trial trial_;
  Checker checker_;
  Memory workspace_;
  std::vector<Runner> runners_;
};

}  // namespace

Ranking race(Backend& backend, const Problem& problem, std::vector<Entry> entries) {
  return Race(backend, problem, std::move(entries)).run();
}

}  // namespace faltung
