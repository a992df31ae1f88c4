// The plan cache's choices for problems whose tuning is still to come.
#include <fmt/core.h>

#include "engine/plan_cache.hpp"
#include "planner/select/layer.hpp"
#include "runtime/threads.hpp"

namespace faltung {
namespace {

// A problem that has had this many calls is likely to stay.
constexpr std::int64_t steady_calls = 8;
// A short one has to prove more, since small sizes recur by chance, and in several layers.
constexpr std::int64_t transient_calls = 32;

// Both are about choices on a device that plans in the background.
bool can_be_finished(const Choice& choice) {
  return choice.is_pending && (choice.task || choice.is_transient);
}

bool needs_new_task(const Choice& choice) { return choice.is_transient || choice.task->is_done; }

void go_on_counting(Choice& choice, const Choice* stale) {
  const Choice none{};
  const Choice& before = stale == nullptr ? none : *stale;
  choice.retry_interval = before.retry_interval;
  choice.calls_until_steady =
      before.calls_until_steady ? before.calls_until_steady : countdown_from(steady_calls);
  choice.calls_left = nullptr;
  if (choice.is_transient)
    choice.calls_left = before.is_transient ? before.calls_left : countdown_from(transient_calls);
}

}  // namespace

// A pin is to hold from the first call, and so is a pick that must repeat.
bool PlanCache::defers(const Problem& problem, const Policy& policy) const {
  return policy.mode == Select::deferred && context_.backend.largest_deferred_race() &&
         policy.pins[static_cast<std::size_t>(problem.pass())].empty() &&
         !problem.options().math.deterministic;
}

ChoicePtr PlanCache::defer(KeyView key, const Choice* stale, const DeviceTurn& turn,
                           bool may_be_transient) {
  const SelectionTimer timer(context_);
  const Request request = key.policy->request_for(key.problem.pass());
  const Problem raced =
      reduced(key.problem, context_.backend.largest_deferred_race().value_or(WorkSize{}));
  const TuningTask* const task = stale == nullptr ? nullptr : stale->task.get();
  const bool was_transient = stale != nullptr && stale->is_transient;
  const bool was_raced =
      task != nullptr && !was_transient && task->is_done && task->problem == raced;
  Request now = request;
  // A guess is checked at once, on tensors of its own.
  now.busy_stream = turn.busy_stream;
  now.is_beside_capture = turn.is_beside_capture;
  now.is_transient = may_be_transient &&
                     (stale == nullptr || (was_transient && *stale->calls_left > 0)) &&
                     is_shorter_than_planning(key.problem, context_.backend);
  const Pick* const result = was_raced ? task->result() : nullptr;
  const Pick pick = result != nullptr ? *result : planner_.choose_at_once(key.problem, now);
  const std::shared_ptr<Choice> choice = choice_of(key.problem, request, pick);
  choice->is_pending = pick.is_untuned;
  choice->is_transient = now.is_transient && pick.is_untuned;
  const bool is_retry = stale != nullptr && task == nullptr && stale->retry_interval > 0;
  const bool needs_task =
      choice->is_transient ? pick.wants_first_round
                           : (is_retry && pick.is_provisional) || (pick.is_untuned && !was_raced);
  if (needs_task) {
    choice->task = choice->is_transient ? queue_.task_for_transient(raced, key.policy)
                                        : queue_.task_for(raced, key.policy, pick);
    choice->awaits_first_round = choice->task->awaits_first_round;
  }
  if (choice->is_transient || needs_task) {
    go_on_counting(*choice, stale);
  } else if (pick.is_untuned || pick.is_provisional) {
    retry_later(*choice, stale);
  }
  context_.telemetry.flush();
  remember(key, choice);
  return choice;
}

// So that they compile while one of them is waited for.
void PlanCache::hurry_all_pending(const DeviceTurn& turn) {
  std::vector<std::pair<Key, ChoicePtr>> pending;
  std::unique_lock lock(mutex_);
  choices_.for_each([&](const Key& key, const ChoicePtr& choice) {
    if (can_be_finished(*choice) && (needs_new_task(*choice) || !choice->task->is_hurried))
      pending.emplace_back(key, choice);
  });
  lock.unlock();
  std::vector<TuningTaskPtr> tasks;
  for (auto& [key, choice] : pending) {
    if (needs_new_task(*choice)) choice = defer(key, choice.get(), turn);
    if (can_be_finished(*choice)) tasks.push_back(choice->task);
  }
  queue_.hurry(tasks);
}

// A near size's task may leave the problem in need of one of its own.
ChoicePtr PlanCache::finish_tasks(KeyView key, ChoicePtr choice, const DeviceTurn& turn) {
  if (!context_.backend.plans_in_background()) return choice;
  while (choice && can_be_finished(*choice)) {
    if (!needs_new_task(*choice)) {
      hurry_all_pending(turn);
      queue_.finish(choice->task, turn);
    }
    choice = defer(key, choice.get(), turn);
  }
  return choice;
}

void PlanCache::tune_pending(const Key& key) {
  context_.stop_if_asked();
  const TeamSizeScope threads(key.threads);
  // A host's kernel needs some stream.
  const std::optional<Stream> stream = key.policy->host ? std::optional(Stream{}) : std::nullopt;
  const ChoicePtr stale = finish_tasks(key, cached(key), {stream});
  if (!stale || !stale->is_pending || context_.backend.threads() != key.threads) return;
  // The race for a near size may have settled it.
  const ChoicePtr again = defer(key, stale.get(), {stream});
  try {
    if (again->is_pending) replace(key, again, {}, false);
  } catch (const Error& error) {
    // What has run so far goes on running, and the other problems still get their turn.
    context_.log(key.problem, fmt::format("tuning failed: {}", error.what()));
  }
  for (const ChoicePtr& choice : {stale, again}) {
    if (choice->task) queue_.drop(choice->task);
  }
}

}  // namespace faltung
