#include "engine/plan_cache.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "planner/select/layer.hpp"
#include "runtime/threads.hpp"

namespace faltung {
namespace {

// Doubles each time that the pick is still provisional, so that trying again costs ever less.
constexpr std::int64_t first_retry_interval = 256;
// A problem that has had this many calls is likely to stay.
constexpr std::int64_t steady_calls = 8;

Countdown countdown_from(std::int64_t calls) {
  return std::make_shared<std::atomic<std::int64_t>>(calls);
}

// Counts one call. Under capture any choice serves, since a better one cannot be made.
bool serves_call(const ChoicePtr& choice, const CallerStream& caller) {
  if (!choice || caller.is_capturing) return choice != nullptr;
  if (const TuningTaskPtr& task = choice->task;
      task && (task->is_done || task->awaits_first_round != choice->awaits_first_round)) {
    return false;
  }
  return !choice->calls_left || (*choice->calls_left)-- > 0;
}

bool is_final(const Choice& choice) { return !choice.calls_left && !choice.task; }

// Both are about choices on a device that plans in the background.
bool can_be_finished(const Choice& choice) {
  return choice.is_pending && (choice.task || choice.is_passing);
}

bool needs_new_task(const Choice& choice) { return choice.is_passing || choice.task->is_done; }

void retry_later(Choice& choice, const Choice* stale) {
  const std::int64_t doubled = stale == nullptr ? 0 : 2 * stale->retry_interval;
  choice.retry_interval = std::clamp(doubled, first_retry_interval, std::int64_t{1} << 40);
  choice.calls_left = countdown_from(choice.retry_interval);
}

std::shared_ptr<Choice> choice_of(const Problem& problem, const Request& request,
                                  const Pick& pick) {
  const bool has_no_fallback =
      problem.options().math.deterministic || (request.strict && !request.pin.empty());
  auto choice = std::make_shared<Choice>(
      Choice{pick.plan, candidate_of(pick.record, pick.is_estimated), request,
             has_no_fallback ? firm_claim_for(problem) : Claim::modest, pick.is_fallback});
  if (pick.rival) choice->rival = rival_of(pick);
  if (pick.is_provisional) retry_later(*choice, nullptr);
  return choice;
}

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

}  // namespace

PlanCache::PlanCache(const DeviceContext& context, Registry registry, EngineContext& engine_context)
    : context_(context),
      warmup_calls_(engine_context.settings.warmup_calls),
      planner_(context, std::move(registry), engine_context.store_cache,
               engine_context.settings.max_plans),
      queue_(context, planner_, engine_context.settings.max_plans),
      warmups_(engine_context.settings.max_plans),
      choices_(engine_context.settings.max_plans) {}

ChoicePtr PlanCache::for_call(const Problem& problem, const PolicyPtr& policy,
                              const CallerStream& caller) {
  const KeyView key = key_of(problem, policy);
  ChoicePtr choice = cached(key);
  // A graph keeps its pick.
  if (caller.is_capturing) choice = finish_tasks(key, choice, {.is_beside_capture = true});
  if (serves_call(choice, caller)) {
    context_.telemetry.add(&Statistics::cache_hits);
  } else {
    choice = replace(key, choice, caller, true);
  }
  if (choice->task && !caller.is_capturing) {
    const bool is_steady = (*choice->calls_until_steady)-- <= 0;
    const Recurrence recurrence = is_steady ? Recurrence::steady : Recurrence::rare;
    queue_.count_call(choice->task, problem, choice->is_passing ? Recurrence::passing : recurrence,
                      caller.stream);
  }
  return choice;
}

ChoicePtr PlanCache::for_plan(const Problem& problem, const PolicyPtr& policy,
                              const CallerStream& caller) {
  const KeyView key = key_of(problem, policy);
  ChoicePtr choice = cached(key);
  if (caller.is_capturing) choice = finish_tasks(key, choice, {.is_beside_capture = true});
  if (!choice || (!is_final(*choice) && !caller.is_capturing)) {
    return replace(key, choice, caller, false);
  }
  context_.telemetry.add(&Statistics::cache_hits);
  return choice;
}

ChoicePtr PlanCache::for_candidate(const Problem& problem, const Policy& policy,
                                   const Candidate& candidate) {
  const auto layer_lock = lock_layer(problem);
  const SelectionTimer timer(context_);
  const Request request = policy.request_for(problem.pass());
  auto choice = choice_of(problem, request, planner_.plan_candidate(problem, request, candidate));
  choice->claim = firm_claim_for(problem);
  choice->is_named = true;
  return choice;
}

ChoicePtr PlanCache::for_prepared_filter(const ChoicePtr& choice, const Problem& problem,
                                         Stream stream) {
  if (choice->is_named || choice->request.prepares_filter) return choice;
  Request request = choice->request;
  request.host = nullptr;
  // Without timing, only a ranking of the unprepared problem is likely to be there.
  request.prepares_filter = request.mode != Select::heuristic;
  const auto layer_lock = lock_layer(problem);
  return select(problem, request, {stream}, nullptr);
}

ChoicePtr PlanCache::for_present_threads(const Choice& choice, const Problem& problem) {
  Request request = choice.request;
  request.mode = Select::heuristic;
  if (choice.candidate.algorithm != host_algorithm) request.pin = to_string(choice.candidate);
  request.strict = true;
  const auto layer_lock = lock_layer(problem);
  try {
    const std::shared_ptr<Choice> again = select(problem, request, {}, nullptr);
    again->request = choice.request;
    again->claim = choice.claim;
    return again;
  } catch (const Error&) {
    return nullptr;
  }
}

ChoicePtr PlanCache::fallback_of(const Choice& choice, const Problem& problem,
                                 const CallerStream& caller) {
  const auto known = [&] {
    const std::scoped_lock lock(mutex_);
    return choice.fallback;
  };
  ChoicePtr stale = known();
  if (serves_call(stale, caller)) return stale;
  const auto layer_lock = lock_layer(problem);
  if (ChoicePtr fresh = known(); fresh != stale) return fresh;
  Request request = choice.request;
  request.mode = Select::heuristic;
  if (choice.candidate.algorithm == host_algorithm) {
    request.host = nullptr;
  } else {
    context_.log(problem,
                 fmt::format("falling back from {}: there is no room for its {} bytes of workspace",
                             to_string(choice.candidate), choice.candidate.workspace_bytes));
    request.workspace_limit = choice.candidate.workspace_bytes - 1;
  }
  ChoicePtr fresh = select(problem, request, caller, stale.get());
  const std::scoped_lock lock(mutex_);
  return choice.fallback = std::move(fresh);
}

std::vector<Candidate> PlanCache::list(const Problem& problem, const PolicyPtr& policy) {
  const auto layer_lock = lock_layer(problem);
  const SelectionTimer timer(context_);
  const Request request = policy->request_for(problem.pass());
  auto [pick, candidates] = planner_.list(problem, request);
  remember(key_of(problem, policy), choice_of(problem, request, pick));
  return std::move(candidates);
}

void PlanCache::compile(std::span<const Problem> problems, const PolicyPtr& policy) {
  std::vector<std::pair<Problem, Request>> tasks;
  for (const Problem& problem : problems) {
    if (!cached(key_of(problem, policy)))
      tasks.emplace_back(problem, policy->request_for(problem.pass()));
  }
  if (tasks.empty()) return;
  const double start = context_.backend.now();
  planner_.compile(tasks);
  context_.telemetry.add(&Statistics::selecting_seconds, context_.backend.now() - start);
}

std::vector<std::function<void()>> PlanCache::pending() {
  std::vector<std::function<void()>> tunings;
  const std::scoped_lock lock(mutex_);
  choices_.for_each([&](const Key& key, const ChoicePtr& choice) {
    if (choice->is_pending) tunings.emplace_back([this, key] { tune_pending(key); });
  });
  return tunings;
}

void PlanCache::forget() {
  queue_.clear();
  planner_.forget();
  const std::scoped_lock lock(mutex_);
  warmups_.clear();
  choices_.clear();
}

KeyedMutex::Lock PlanCache::lock_layer(const Problem& problem) {
  return {layers_, layer_text(problem)};
}

ChoicePtr PlanCache::cached(KeyView key) {
  const std::scoped_lock lock(mutex_);
  const ChoicePtr* found = choices_.find(key);
  return found == nullptr ? nullptr : *found;
}

void PlanCache::remember(KeyView key, ChoicePtr choice) {
  if (choice->is_fallback) context_.telemetry.add(&Statistics::fallbacks);
  const std::scoped_lock lock(mutex_);
  choices_[{key.problem, key.policy, key.threads}] = std::move(choice);
}

ChoicePtr PlanCache::replace(KeyView key, const ChoicePtr& stale, const CallerStream& caller,
                             bool is_for_call) {
  const Countdown warmup = is_for_call && !caller.is_capturing ? warmup_of(key.problem) : nullptr;
  // The buffers grew when more memory was free.
  if (!warmup && stale && stale->is_warmup) context_.workspace.trim();
  if (is_for_call && !warmup && !caller.is_capturing && defers(key.problem, *key.policy))
    return defer(key, stale.get(), caller.stream);
  const auto layer_lock = lock_layer(key.problem);
  // Another thread may have chosen while this one waited.
  if (ChoicePtr fresh = cached(key);
      fresh && fresh != stale &&
      (is_for_call ? (warmup && fresh->is_warmup) || serves_call(fresh, caller)
                   : is_final(*fresh))) {
    context_.telemetry.add(&Statistics::cache_hits);
    return fresh;
  }
  Request request = key.policy->request_for(key.problem.pass());
  if (warmup) request.mode = Select::heuristic;
  const std::shared_ptr<Choice> choice = select(key.problem, request, caller, stale.get());
  if (warmup) {
    choice->calls_left = warmup;
    choice->is_warmup = true;
  }
  remember(key, choice);
  return choice;
}

// A pin is to hold from the first call, and so is a pick that must repeat.
bool PlanCache::defers(const Problem& problem, const Policy& policy) const {
  return policy.mode == Select::deferred && context_.backend.largest_deferred_race() &&
         policy.pins[static_cast<std::size_t>(problem.pass())].empty() &&
         !problem.options().math.deterministic;
}

ChoicePtr PlanCache::defer(KeyView key, const Choice* stale, std::optional<Stream> stream) {
  const SelectionTimer timer(context_);
  const Request request = key.policy->request_for(key.problem.pass());
  const Problem raced =
      reduced(key.problem, context_.backend.largest_deferred_race().value_or(WorkSize{}));
  const TuningTask* const task = stale == nullptr ? nullptr : stale->task.get();
  const bool was_raced = task != nullptr && task->is_done && task->problem == raced;
  Request now = request;
  now.busy_stream = stream;
  now.is_passing = stale == nullptr && is_shorter_than_planning(key.problem, context_.backend);
  const Pick* const result = was_raced ? task->result() : nullptr;
  const Pick pick = result != nullptr ? *result : planner_.choose_at_once(key.problem, now);
  const std::shared_ptr<Choice> choice = choice_of(key.problem, request, pick);
  choice->is_pending = pick.is_untuned;
  choice->is_passing = now.is_passing && pick.is_untuned;
  const bool is_retry = stale != nullptr && task == nullptr && stale->retry_interval > 0;
  const bool needs_task =
      choice->is_passing ? pick.wants_first_round
                         : (is_retry && pick.is_provisional) || (pick.is_untuned && !was_raced);
  if (needs_task) {
    choice->task = queue_.task_for(raced, key.policy, pick, choice->is_passing);
    choice->awaits_first_round = choice->task->awaits_first_round;
    const bool has_count = stale != nullptr && stale->calls_until_steady;
    choice->calls_until_steady =
        has_count ? stale->calls_until_steady : countdown_from(steady_calls);
  }
  if (choice->is_passing || needs_task) {
    choice->calls_left = choice->is_passing ? countdown_from(steady_calls) : nullptr;
    choice->retry_interval = stale == nullptr ? 0 : stale->retry_interval;
  } else if (pick.is_untuned || pick.is_provisional) {
    retry_later(*choice, stale);
  }
  context_.telemetry.flush();
  remember(key, choice);
  return choice;
}

// So that they compile while one of them is waited for.
void PlanCache::hurry_all_pending() {
  std::vector<std::pair<Key, ChoicePtr>> pending;
  std::unique_lock lock(mutex_);
  choices_.for_each([&](const Key& key, const ChoicePtr& choice) {
    if (can_be_finished(*choice) && (needs_new_task(*choice) || !choice->task->is_hurried))
      pending.emplace_back(key, choice);
  });
  lock.unlock();
  std::vector<TuningTaskPtr> tasks;
  for (auto& [key, choice] : pending) {
    if (needs_new_task(*choice)) choice = defer(key, choice.get(), {});
    if (can_be_finished(*choice)) tasks.push_back(choice->task);
  }
  queue_.hurry(tasks);
}

// A near size's task may leave the problem in need of one of its own.
ChoicePtr PlanCache::finish_tasks(KeyView key, ChoicePtr choice, const DeviceTurn& turn) {
  if (!context_.backend.plans_in_background()) return choice;
  while (choice && can_be_finished(*choice)) {
    if (!needs_new_task(*choice)) {
      hurry_all_pending();
      queue_.finish(choice->task, turn);
    }
    choice = defer(key, choice.get(), turn.busy_stream);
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
  const ChoicePtr again = defer(key, stale.get(), stream);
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

// Counts one call. Null once the layer's warm-up is over.
Countdown PlanCache::warmup_of(const Problem& problem) {
  if (warmup_calls_ == 0) return nullptr;
  const std::scoped_lock lock(mutex_);
  Countdown& calls_left = warmups_[layer_text(problem)];
  if (!calls_left) calls_left = countdown_from(warmup_calls_);
  return (*calls_left)-- > 0 ? calls_left : nullptr;
}

std::shared_ptr<Choice> PlanCache::select(const Problem& problem, const Request& request,
                                          const CallerStream& caller, const Choice* stale) {
  const SelectionTimer timer(context_);
  Request now = request;
  now.may_run = !caller.is_capturing;
  now.busy_stream = caller.stream;
  auto choice = choice_of(problem, request, planner_.choose(problem, now));
  if (caller.is_capturing) {
    choice->retry_interval = 0;
    choice->calls_left = countdown_from(0);
  } else if (choice->calls_left) {
    retry_later(*choice, stale);
  }
  return choice;
}

}  // namespace faltung
