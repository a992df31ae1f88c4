#include "engine/plan_cache.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "planner/select/layer.hpp"

namespace faltung {
namespace {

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
    queue_.count_call(choice->task, problem, (*choice->calls_until_steady)-- <= 0, caller.stream);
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
    return defer(key, stale.get(), {caller.stream}, true);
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
