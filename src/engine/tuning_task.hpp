// One deferred selection, whose rankings will serve all the sizes near it.
#pragma once

#include <atomic>
#include <memory>
#include <stop_token>
#include <thread>

#include "engine/policy.hpp"
#include "planner/tune/slices.hpp"

namespace faltung {

struct TuningTask {
  /// Null until a thread of its own has finished it.
  const Pick* result() const { return has_pick ? &pick : nullptr; }

  void cancel() {
    is_done = true;
    stop.request_stop();
  }

  const Problem problem;
  const PolicyPtr policy;
  const int threads;
  const std::string layer;
  /// See Pick::obstacle.
  const std::string obstacle;
  const std::size_t workspace_limit;
  const double made_at;
  /// See Request::is_first_round. The full race follows.
  std::atomic<bool> awaits_first_round;
  std::atomic<bool> is_done = false;
  /// The least time that its calls so far could have taken.
  std::atomic<double> work = 0;
  /// The thread of its latest call.
  std::atomic<std::thread::id> caller = std::this_thread::get_id();

  // These are the queue's.
  /// With any, it has no race and no ranking: see TransientSizes. They stay as they are once it
  /// starts.
  std::vector<Problem> transient_sizes = {};
  std::int64_t calls = 0;
  /// It was not called while its turn lasted.
  bool is_idle = false;
  std::unique_ptr<Slices> slices = {};

  // These are the tuning threads'.
  std::atomic<bool> is_started = false;
  /// Someone waits for it to be done, or is about to.
  std::atomic<bool> is_hurried = false;
  std::stop_source stop = {};
  Pick pick = {};
  std::atomic<bool> has_pick = false;
};

using TuningTaskPtr = std::shared_ptr<TuningTask>;

}  // namespace faltung
