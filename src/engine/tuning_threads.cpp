#include "engine/tuning_threads.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "runtime/threads.hpp"

namespace faltung {
namespace {

// The first rounds bring most of the gain for a small part of the work.
auto urgency_of(const TuningTask& task) {
  return std::pair(task.awaits_first_round.load(), task.work.load());
}

// Half of them may wait for the device while the others compile.
std::size_t most_tuning_threads() { return 2 * std::size_t(background_cores()) + 2; }

}  // namespace

class TuningThreads::TaskHandover final : public Handover {
 public:
  TaskHandover(TuningThreads& owner, const TuningTask& task) : owner_(owner), task_(task) {}
  void run(const Step& step) override { owner_.hand_over(task_, step); }

 private:
  TuningThreads& owner_;
  const TuningTask& task_;
};

TuningThreads::TuningThreads(const DeviceContext& context, Planner& planner)
    : context_(context), planner_(planner), closes_on_exit_(call_on_exit([this] { close(); })) {}

TuningThreads::~TuningThreads() {
  closes_on_exit_ = nullptr;
  close();
  for (std::thread& thread : threads_) thread.detach();
}

void TuningThreads::start(std::span<const TuningTaskPtr> tasks) {
  const std::scoped_lock lock(mutex_);
  for (const TuningTaskPtr& task : tasks) {
    if (!task->is_started.exchange(true)) waiting_.push_back(task);
  }
  join_ended();
  const std::size_t wanted = std::min(most_tuning_threads(), running_.size() + waiting_.size());
  try {
    for (; !is_closed_ && working_ < wanted; ++working_) threads_.emplace_back([this] { work(); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
  }
  if (is_closed_ || working_ == 0) {
    for (const TuningTaskPtr& task : std::exchange(waiting_, {})) task->cancel();
  }
}

std::optional<std::thread::id> TuningThreads::next_caller() const {
  const std::scoped_lock lock(mutex_);
  const Posted* const posted = next_step();
  return posted == nullptr ? std::nullopt : std::optional(posted->task.caller.load());
}

bool TuningThreads::has_first_round() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(running_, [](auto& task) { return task->awaits_first_round.load(); });
}

bool TuningThreads::run_step(const DeviceTurn& turn) {
  std::unique_lock lock(mutex_);
  Posted* const posted = next_step();
  if (posted == nullptr) return false;
  posted->is_taken = true;
  lock.unlock();
  const auto give_back = [&](bool is_finished) {
    lock.lock();
    posted->is_taken = false;
    posted->is_finished = is_finished;
    changed_.notify_all();
  };
  bool is_finished = true;
  try {
    posted->step(turn);
  } catch (const Paused&) {
    is_finished = false;
  } catch (const Interrupted&) {
    give_back(false);
    throw;
  } catch (const OutOfMemory& error) {
    posted->failure = std::make_exception_ptr(OutOfMemory(error.what()));
  } catch (const std::exception& error) {
    // A copy, since the exception of a callback may be bound to this thread.
    posted->failure = std::make_exception_ptr(Error(error.what()));
  } catch (...) {
    give_back(false);
    throw;
  }
  give_back(is_finished);
  return true;
}

void TuningThreads::await_step(const TuningTask& task) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::milliseconds(20),
                    [&] { return task.is_done || next_step() != nullptr; });
}

void TuningThreads::close() {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  for (const TuningTaskPtr& task : std::exchange(waiting_, {})) task->cancel();
  for (const TuningTaskPtr& task : running_) task->cancel();
  // An exit may have stopped a thread of the program in the middle of a step.
  changed_.wait(lock, [&] {
    return std::cmp_equal(working_, std::ranges::count(posted_, true, &Posted::is_taken));
  });
  join_ended();
}

// Under the lock.
void TuningThreads::join_ended() {
  std::erase_if(threads_, [&](std::thread& thread) {
    if (std::erase(ended_, thread.get_id()) > 0) thread.join();
    return !thread.joinable();
  });
}

void TuningThreads::work() {
  lower_own_priority();
  const TeamSizeScope alone(1);
  std::unique_lock lock(mutex_);
  while (!waiting_.empty()) {
    const auto best =
        std::ranges::max_element(waiting_, {}, [](const auto& one) { return urgency_of(*one); });
    const TuningTaskPtr task = running_.emplace_back(*best);
    waiting_.erase(best);
    if (task->is_hurried) task->awaits_first_round = false;
    const bool is_first_round = task->awaits_first_round;
    lock.unlock();
    if (!task->is_done) select(*task, is_first_round);
    lock.lock();
    std::erase(running_, task);
    task->awaits_first_round = false;
    if (!is_first_round || !task->transient_sizes.empty()) {
      task->is_done = true;
    } else if (task->is_hurried) {
      waiting_.push_back(task);
    } else {
      task->is_started = false;
    }
    changed_.notify_all();
  }
  --working_;
  ended_.push_back(std::this_thread::get_id());
  changed_.notify_all();
}

void TuningThreads::select(TuningTask& task, bool is_first_round) {
  const BackgroundScope scope(task.stop.get_token());
  try {
    TaskHandover handover(*this, task);
    Request request = task.policy->request_for(task.problem.pass());
    if (is_first_round) request.mode = Select::heuristic;
    request.is_first_round = is_first_round;
    request.is_deferred = true;
    request.workspace_limit = std::min(request.workspace_limit, task.workspace_limit);
    request.handover = &handover;
    if (!task.transient_sizes.empty())
      return planner_.prepare_for_sizes(task.transient_sizes, request);
    Pick pick = planner_.choose(task.problem, request);
    if (is_first_round) return;
    task.pick = std::move(pick);
    task.has_pick = true;
  } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): it has been cancelled.
  } catch (const std::exception& error) {
    context_.log(
        task.problem,
        fmt::format("{} failed: {}", is_first_round ? "the first round" : "tuning", error.what()));
  }
}

void TuningThreads::hand_over(const TuningTask& task, const Handover::Step& step) {
  Posted posted{task, step};
  std::unique_lock lock(mutex_);
  posted_.push_back(&posted);
  changed_.notify_all();
  changed_.wait(lock, task.stop.get_token(), [&] { return posted.is_finished; });
  // A step that is running uses this thread's stack.
  changed_.wait(lock, [&] { return !posted.is_taken; });
  std::erase(posted_, &posted);
  if (posted.failure) std::rethrow_exception(posted.failure);
  if (!posted.is_finished) throw Interrupted("tuning has ended");
}

// Under the lock.
TuningThreads::Posted* TuningThreads::next_step() const {
  Posted* best = nullptr;
  for (Posted* one : posted_) {
    if (one->is_taken || one->is_finished || one->task.is_done) continue;
    if (best == nullptr || urgency_of(one->task) > urgency_of(best->task)) best = one;
  }
  return best;
}

}  // namespace faltung
