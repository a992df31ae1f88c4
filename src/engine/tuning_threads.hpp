// Makes deferred selections on threads of their own, for a device on which planning is slow. Their
// steps on the device wait until a thread of the program runs them. Safe to share between threads.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "engine/tuning_task.hpp"
#include "planner/planner.hpp"
#include "planner/tune/handover.hpp"

namespace faltung {

class TuningThreads {
 public:
  TuningThreads(const DeviceContext& context, Planner& planner);
  TuningThreads(const TuningThreads&) = delete;
  TuningThreads& operator=(const TuningThreads&) = delete;
  ~TuningThreads();

  /// Each for its first round if it awaits one, and else for its race. One that is under way stays.
  void start(std::span<const TuningTaskPtr> tasks);
  /// Of the task with the waiting step that matters most.
  std::optional<std::thread::id> next_caller() const;
  bool has_first_round() const;
  /// Runs the waiting step that matters most, until it ends or pauses. False if there is none.
  bool run_step(const DeviceTurn& turn);
  /// Returns within a moment, or sooner if there is a step or the task is done.
  void await_step(const TuningTask& task);
  /// Cancels all tasks, now and to come, and waits for the threads.
  void close();

 private:
  class TaskHandover;
  struct Posted {
    const TuningTask& task;
    const Handover::Step& step;
    bool is_taken = false;
    bool is_finished = false;
    std::exception_ptr failure = {};
  };

  void join_ended();
  void work();
  void select(TuningTask& task, bool is_first_round);
  void hand_over(const TuningTask& task, const Handover::Step& step);
  Posted* next_step() const;

  DeviceContext context_;
  Planner& planner_;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<TuningTaskPtr> waiting_;
  std::vector<TuningTaskPtr> running_;
  std::vector<Posted*> posted_;
  std::vector<std::thread> threads_;
  /// Of `threads_`, those that have not ended.
  std::size_t working_ = 0;
  std::vector<std::thread::id> ended_;
  bool is_closed_ = false;
  std::shared_ptr<void> closes_on_exit_;
};

}  // namespace faltung
