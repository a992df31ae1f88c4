// Runs the races that calls have put off, in slices ahead of later calls. The caller's thread runs
// them, so they have its cores, its stream and its framework's state. Where planning is slow, other
// threads do that part. Safe to share between threads.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/tuning_threads.hpp"

namespace faltung {

class TuningQueue {
 public:
  TuningQueue(const DeviceContext& context, Planner& planner, std::size_t most_tasks);

  /// One that is queued and near enough, or a new one. `pick` is what runs until it is done.
  TuningTaskPtr task_for(const Problem& raced, const PolicyPtr& policy, const Pick& pick);
  /// The one that gathers the layer's transient sizes for which nothing of ours is ready.
  TuningTaskPtr task_for_transient(const Problem& problem, const PolicyPtr& policy);
  /// Runs a slice if the program has earned the time. A layer that has fallen out of use gets no
  /// race. A call `is_steady` if its very problem keeps coming.
  void count_call(const TuningTaskPtr& task, const Problem& problem, bool is_steady,
                  std::optional<Stream> stream);

  // These two are for a device that plans in the background.
  /// Starts their races now.
  void hurry(std::span<const TuningTaskPtr> tasks);
  /// Runs the steps of all tasks until this one is done.
  void finish(const TuningTaskPtr& task, const DeviceTurn& turn);

  /// All count what they take out as done. After close(), no thread of its own runs.
  void drop(const TuningTaskPtr& task);
  void clear();
  void close();

 private:
  template <class Serves>
  TuningTaskPtr find_or_add(const Problem& problem, const PolicyPtr& policy, const Pick& pick,
                            std::unique_lock<std::mutex>& lock, const Serves& serves);
  void earn_credit(double share);
  void start_due_tasks(const TuningTask& called);
  bool has_turn(const TuningTask& task);
  bool has_step_for_caller();
  void run_own_slice(const TuningTaskPtr& task, double deadline);
  void run_steps(std::optional<Stream> stream, double deadline);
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
  /// Since when the next step has been another thread's.
  double waits_since_ = infinity;
  std::optional<TuningThreads> threads_;
};

}  // namespace faltung
