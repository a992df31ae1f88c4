// Runs the races that calls have put off, in slices ahead of later calls. The caller's thread runs
// them, so they have its cores and its framework's state, and an exit or a fork finds none running.
// Safe to share between threads.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/policy.hpp"
#include "planner/planner.hpp"
#include "planner/tune/slices.hpp"

namespace faltung {

/// One selection, whose rankings will serve all the sizes near it.
struct TuningTask {
  const Problem problem;
  const PolicyPtr policy;
  const int threads;
  const std::string layer;
  std::atomic<bool> is_done = false;

  // The rest is the queue's.
  /// Of the calls so far, as a multiple of the largest race.
  double work = 0;
  /// It was not called while its turn lasted.
  bool is_idle = false;
  std::unique_ptr<Slices> slices = {};
};

using TuningTaskPtr = std::shared_ptr<TuningTask>;

class TuningQueue {
 public:
  TuningQueue(const DeviceContext& context, Planner& planner, std::size_t most_tasks)
      : context_(context), planner_(planner), most_tasks_(most_tasks) {}

  /// One that is queued and near enough, or a new one.
  TuningTaskPtr task_for(const Problem& raced, const PolicyPtr& policy);
  /// Runs a slice of the task if the program has earned the time, and no task matters more. Only
  /// the calls that a task serves run it, so a layer that has fallen out of use costs nothing.
  /// A call `is_steady` if its very problem keeps coming.
  void count_call(const TuningTaskPtr& task, WorkSize work, bool is_steady);
  /// Both count what they take out as done.
  void drop(const TuningTaskPtr& task);
  void clear();

 private:
  bool has_turn(const TuningTask& task);
  /// Returns whether the task is finished.
  bool run_slice(const TuningTask& task, Slices& slices);
  void restart_clocks();

  DeviceContext context_;
  Planner& planner_;
  std::size_t most_tasks_;
  std::mutex mutex_;
  std::vector<TuningTaskPtr> tasks_;
  bool is_running_ = false;
  /// The seconds that slices may take now. A step that runs over makes it negative.
  double credit_ = 0;
  double counted_until_ = 0;
  double busy_seconds_counted_ = 0;
};

}  // namespace faltung
