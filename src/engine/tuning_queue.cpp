#include "engine/tuning_queue.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "planner/select/layer.hpp"

namespace faltung {
namespace {

// Of the time that the program works. Sizes that keep changing are a sign of a service, whose
// requests should hardly notice.
constexpr double steady_share = 0.15;
constexpr double changing_share = 0.04;
// Each slice has to make its tensors first.
constexpr double shortest_slice = 0.02;
constexpr double longest_slice = 0.1;

bool is_ahead(const TuningTask& first, const TuningTask& second) {
  // Half a race gains nothing.
  const auto rank = [](const TuningTask& task) {
    return std::tuple(!task.is_idle, task.slices != nullptr, task.work);
  };
  return rank(first) > rank(second);
}

}  // namespace

TuningTaskPtr TuningQueue::task_for(const Problem& raced, const PolicyPtr& policy) {
  const std::string layer = layer_text(raced);
  const std::vector<std::int64_t> sizes = sizes_of(raced);
  const int threads = context_.backend.threads();
  const auto serves = [&](const TuningTaskPtr& task) {
    if (task->layer != layer || task->threads != threads || *task->policy != *policy) return false;
    if (policy->retune == Retune::always) return task->problem == raced;
    return policy->retune == Retune::never || distance_between(sizes, sizes_of(task->problem)) <= 1;
  };
  const std::scoped_lock lock(mutex_);
  if (const auto known = std::ranges::find_if(tasks_, serves); known != tasks_.end()) return *known;
  if (tasks_.empty()) restart_clocks();
  if (tasks_.size() == most_tasks_) {
    tasks_.front()->is_done = true;
    tasks_.erase(tasks_.begin());
  }
  return tasks_.emplace_back(new TuningTask{raced, policy, threads, layer});
}

void TuningQueue::count_call(const TuningTaskPtr& task, WorkSize work, bool is_steady) {
  const Backend& backend = context_.backend;
  const WorkSize largest = backend.largest_deferred_race().value_or(work);
  std::unique_lock lock(mutex_);
  task->work += work.flops / largest.flops + work.image_bytes / largest.image_bytes;
  task->is_idle = false;
  if (is_running_ || task->is_done) return;
  // A program that waits for its input earns nothing.
  const double since = std::exchange(counted_until_, backend.now());
  const double busy_before = std::exchange(busy_seconds_counted_, backend.busy_seconds());
  const double worked = std::clamp(
      std::min(counted_until_ - since, busy_seconds_counted_ - busy_before), 0.0, infinity);
  credit_ = std::min(longest_slice, credit_ + worked * (is_steady ? steady_share : changing_share));
  if (!has_turn(*task)) return;

  std::unique_ptr<Slices> slices =
      task->slices ? std::move(task->slices) : std::make_unique<Slices>();
  slices->end_next_at(counted_until_ + (is_steady ? credit_ : shortest_slice));
  const double start = counted_until_;
  const auto end_slice = [&] {
    lock.lock();
    is_running_ = false;
    restart_clocks();
    credit_ -= counted_until_ - start;
    context_.telemetry.add(&Statistics::selecting_seconds, counted_until_ - start);
  };
  is_running_ = true;
  lock.unlock();
  bool is_finished = false;
  try {
    is_finished = run_slice(*task, *slices);
  } catch (...) {
    end_slice();
    throw;
  }
  end_slice();
  if (!is_finished) {
    task->slices = std::move(slices);
    return;
  }
  task->is_done = true;
  std::erase(tasks_, task);
}

void TuningQueue::drop(const TuningTaskPtr& task) {
  const std::scoped_lock lock(mutex_);
  task->is_done = true;
  std::erase(tasks_, task);
}

void TuningQueue::clear() {
  const std::scoped_lock lock(mutex_);
  for (const TuningTaskPtr& task : tasks_) task->is_done = true;
  tasks_.clear();
}

bool TuningQueue::has_turn(const TuningTask& task) {
  if (credit_ < shortest_slice) return false;
  // A race or a benchmark on another thread could keep the device for long.
  if (!std::unique_lock(context_.backend.own_stream_mutex(), std::try_to_lock)) return false;
  if (credit_ == longest_slice) {
    for (const TuningTaskPtr& other : tasks_) other->is_idle = other.get() != &task;
  }
  return std::ranges::none_of(tasks_, [&](const auto& other) { return is_ahead(*other, task); });
}

bool TuningQueue::run_slice(const TuningTask& task, Slices& slices) {
  Request request = task.policy->request_for(task.problem.pass());
  request.is_deferred = true;
  request.slices = &slices;
  try {
    planner_.choose(task.problem, request);
  } catch (const Paused&) {
    return false;
  } catch (const Error& error) {
    context_.log(task.problem, fmt::format("tuning failed: {}", error.what()));
  }
  return true;
}

void TuningQueue::restart_clocks() {
  counted_until_ = context_.backend.now();
  busy_seconds_counted_ = context_.backend.busy_seconds();
}

}  // namespace faltung
