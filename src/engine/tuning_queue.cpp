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
// Compiling stays out of the way of a program's first step, which also shows what matters most.
constexpr double first_round_delay = 0.25;
// After that, the thread that calls a problem may be gone for good.
constexpr double longest_wait_for_caller = 3;
// A whole race compiles many kernels, which sizes that are hardly used do not repay.
constexpr std::int64_t calls_before_race = 8;
// Enough to tell which config has the same kernels for most sizes.
constexpr std::size_t sizes_before_compiling = 8;

bool is_ahead(const TuningTask& first, const TuningTask& second) {
  // Half a race gains nothing.
  const auto rank = [](const TuningTask& task) {
    return std::tuple(!task.is_idle, task.slices != nullptr, task.work.load());
  };
  return rank(first) > rank(second);
}

}  // namespace

TuningQueue::TuningQueue(const DeviceContext& context, Planner& planner, std::size_t most_tasks)
    : context_(context), planner_(planner), most_tasks_(most_tasks) {
  if (context.backend.plans_in_background()) threads_.emplace(context, planner);
}

// Takes the lock, and leaves it held.
template <class Serves>
TuningTaskPtr TuningQueue::find_or_add(const Problem& problem, const PolicyPtr& policy,
                                       const Pick& pick, std::unique_lock<std::mutex>& lock,
                                       const Serves& serves) {
  const std::string layer = layer_text(problem);
  const int threads = context_.backend.threads();
  const std::size_t budget = planner_.recent_budget();
  lock = std::unique_lock(mutex_);
  std::erase_if(tasks_, [](const TuningTaskPtr& task) { return task->is_done.load(); });
  for (const TuningTaskPtr& task : tasks_) {
    if (task->layer == layer && task->threads == threads && *task->policy == *policy &&
        serves(*task)) {
      return task;
    }
  }
  if (tasks_.empty()) restart_clocks();
  if (tasks_.size() == most_tasks_) {
    // The oldest of those with the fewest calls.
    const auto least = std::ranges::min_element(tasks_, {}, &TuningTask::calls);
    (*least)->cancel();
    tasks_.erase(least);
  }
  return tasks_.emplace_back(new TuningTask{problem, policy, threads, layer, pick.obstacle, budget,
                                            context_.backend.now(),
                                            threads_ && pick.wants_first_round});
}

TuningTaskPtr TuningQueue::task_for(const Problem& raced, const PolicyPtr& policy,
                                    const Pick& pick) {
  const std::vector<std::int64_t> sizes = sizes_of(raced);
  std::unique_lock<std::mutex> lock;
  return find_or_add(raced, policy, pick, lock, [&](const TuningTask& task) {
    if (!task.transient_sizes.empty() || (threads_ && task.obstacle != pick.obstacle)) return false;
    if (policy->retune == Retune::always) return task.problem == raced;
    return policy->retune == Retune::never || distance_between(sizes, sizes_of(task.problem)) <= 1;
  });
}

TuningTaskPtr TuningQueue::task_for_transient(const Problem& problem, const PolicyPtr& policy) {
  std::unique_lock<std::mutex> lock;
  TuningTaskPtr task =
      find_or_add(problem, policy, {.record = {}, .plan = {}, .wants_first_round = true}, lock,
                  [](const TuningTask& one) { return !one.transient_sizes.empty(); });
  if (task->transient_sizes.size() < sizes_before_compiling)
    task->transient_sizes.push_back(problem);
  return task;
}

void TuningQueue::count_call(const TuningTaskPtr& task, const Problem& problem, bool is_steady,
                             std::optional<Stream> stream) {
  Backend& backend = context_.backend;
  // First rounds are few, and spare each later size the host's planning.
  const bool is_repaid = is_steady || (threads_ && threads_->has_first_round());
  const double share = is_repaid ? steady_share : changing_share;
  std::unique_lock lock(mutex_);
  task->work += least_seconds_of(problem, backend);
  ++task->calls;
  task->caller = std::this_thread::get_id();
  task->is_idle = false;
  if (is_running_ || task->is_done) return;
  earn_credit(share);
  if (threads_) start_due_tasks(*task);
  if (!has_turn(*task)) return;

  double start = counted_until_;
  const auto end_slice = [&] {
    if (!lock) lock.lock();
    is_running_ = false;
    restart_clocks();
    credit_ -= counted_until_ - start;
    context_.telemetry.add(&Statistics::selecting_seconds, counted_until_ - start);
  };
  is_running_ = true;
  try {
    if (threads_ && stream) {
      // The work that the program has queued is its own time.
      lock.unlock();
      backend.synchronize(*stream);
      lock.lock();
      earn_credit(share);
      start = counted_until_;
    }
    const double deadline = start + (is_steady ? credit_ : (threads_ ? 0 : shortest_slice));
    lock.unlock();
    threads_ ? run_steps(stream, deadline) : run_own_slice(task, deadline);
  } catch (...) {
    end_slice();
    throw;
  }
  end_slice();
}

void TuningQueue::hurry(std::span<const TuningTaskPtr> tasks) {
  for (const TuningTaskPtr& task : tasks) task->is_hurried = true;
  if (threads_) threads_->start(tasks);
}

void TuningQueue::finish(const TuningTaskPtr& task, const DeviceTurn& turn) {
  hurry({&task, 1});
  while (threads_ && !task->is_done) {
    context_.stop_if_asked();
    const double start = context_.backend.now();
    if (!threads_->run_step(turn)) threads_->await_step(*task);
    context_.telemetry.add(&Statistics::selecting_seconds, context_.backend.now() - start);
    context_.telemetry.flush();
  }
}

void TuningQueue::drop(const TuningTaskPtr& task) {
  const std::scoped_lock lock(mutex_);
  task->cancel();
  std::erase(tasks_, task);
}

void TuningQueue::clear() {
  const std::scoped_lock lock(mutex_);
  for (const TuningTaskPtr& task : tasks_) task->cancel();
  tasks_.clear();
}

void TuningQueue::close() {
  clear();
  if (threads_) threads_->close();
}

// A program that waits for its input earns nothing.
void TuningQueue::earn_credit(double share) {
  const double since = counted_until_;
  const double busy_before = busy_seconds_counted_;
  restart_clocks();
  const double worked = std::min(counted_until_ - since, busy_seconds_counted_ - busy_before);
  credit_ = std::min(longest_slice, credit_ + std::max(worked, 0.0) * share);
}

// All at once, so that the threads take them in order.
void TuningQueue::start_due_tasks(const TuningTask& called) {
  const auto is_due = [&](const TuningTask& task) {
    if (task.is_started || task.is_done) return false;
    if (!task.transient_sizes.empty()) return task.transient_sizes.size() == sizes_before_compiling;
    return task.awaits_first_round ? counted_until_ - task.made_at >= first_round_delay
                                   : task.calls >= calls_before_race;
  };
  if (!threads_ || !is_due(called)) return;
  std::vector<TuningTaskPtr> due;
  std::ranges::copy_if(tasks_, std::back_inserter(due), [&](auto& task) { return is_due(*task); });
  threads_->start(due);
}

bool TuningQueue::has_turn(const TuningTask& task) {
  if (credit_ < shortest_slice) return false;
  // A race or a benchmark on another thread could keep the device for long.
  if (!std::unique_lock(context_.backend.own_stream_mutex(), std::try_to_lock)) return false;
  if (threads_) return has_step_for_caller();
  if (credit_ == longest_slice) {
    for (const TuningTaskPtr& other : tasks_) other->is_idle = other.get() != &task;
  }
  return std::ranges::none_of(tasks_, [&](const auto& other) { return is_ahead(*other, task); });
}

// PyTorch keeps cuDNN's plans for each thread, and a thread that has none may compile for a second.
bool TuningQueue::has_step_for_caller() {
  const std::optional<std::thread::id> caller = threads_ ? threads_->next_caller() : std::nullopt;
  if (!caller || caller == std::this_thread::get_id()) {
    waits_since_ = infinity;
    return caller.has_value();
  }
  waits_since_ = std::min(waits_since_, counted_until_);
  return counted_until_ - waits_since_ > longest_wait_for_caller;
}

// Only the calls that the task serves run it, since they have its threads.
void TuningQueue::run_own_slice(const TuningTaskPtr& task, double deadline) {
  std::unique_lock lock(mutex_);
  std::unique_ptr<Slices> slices =
      task->slices ? std::move(task->slices) : std::make_unique<Slices>();
  lock.unlock();
  slices->end_next_at(deadline);
  Request request = task->policy->request_for(task->problem.pass());
  request.is_deferred = true;
  request.slices = slices.get();
  try {
    planner_.choose(task->problem, request);
  } catch (const Paused&) {
    lock.lock();
    task->slices = std::move(slices);
    return;
  } catch (const Error& error) {
    context_.log(task->problem, fmt::format("tuning failed: {}", error.what()));
  }
  drop(task);
}

void TuningQueue::run_steps(std::optional<Stream> stream, double deadline) {
  Slices slices;
  slices.end_next_at(deadline);
  const DeviceTurn turn{.busy_stream = stream, .slices = &slices};
  while (threads_ && threads_->run_step(turn) && !slices.is_over(context_.backend.now())) {
    if (const std::scoped_lock lock(mutex_); !has_step_for_caller()) break;
  }
  context_.telemetry.flush();
}

void TuningQueue::restart_clocks() {
  counted_until_ = context_.backend.now();
  busy_seconds_counted_ = context_.backend.busy_seconds();
}

}  // namespace faltung
