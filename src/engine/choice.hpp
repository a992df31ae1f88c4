// A pick that is ready to run, with the rules for when it is made again.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "engine/tuning_task.hpp"
#include "planner/planner.hpp"

namespace faltung {

struct Choice;
using ChoicePtr = std::shared_ptr<const Choice>;
using Countdown = std::shared_ptr<std::atomic<std::int64_t>>;

struct Choice {
  ExecutablePtr plan;
  Candidate candidate;
  Request request;
  Claim claim = Claim::modest;
  bool is_fallback = false;
  /// Null for a final choice. A provisional one is made again after this many more calls.
  Countdown calls_left = {};
  bool is_warmup = false;
  bool is_named = false;
  /// What calls_left began at, for a provisional pick.
  std::int64_t retry_interval = 0;
  std::optional<Candidate> rival = {};
  /// Engine::wait would tune its problem.
  bool is_pending = false;
  /// It is made again once this is done.
  TuningTaskPtr task = {};
  /// And before that, when the task's first round is.
  bool awaits_first_round = false;
  Countdown calls_until_steady = {};
  /// See Request::is_transient. It is made again when its problem has turned out to be steady.
  bool is_transient = false;
  /// Under the plan cache's lock.
  mutable ChoicePtr fallback = {};
};

Countdown countdown_from(std::int64_t calls);
std::shared_ptr<Choice> choice_of(const Problem& problem, const Request& request, const Pick& pick);
/// Makes it provisional, for twice as many calls as `stale` was.
void retry_later(Choice& choice, const Choice* stale);

/// Counts one selection, and its time.
class SelectionTimer {
 public:
  explicit SelectionTimer(const DeviceContext& context)
      : context_(context), start_(context.backend.now()) {
    context_.telemetry.add(&Statistics::selections);
  }
  SelectionTimer(const SelectionTimer&) = delete;
  SelectionTimer& operator=(const SelectionTimer&) = delete;
  ~SelectionTimer() {
    context_.telemetry.add(&Statistics::selecting_seconds, context_.backend.now() - start_);
  }

 private:
  const DeviceContext& context_;
  double start_;
};

}  // namespace faltung
