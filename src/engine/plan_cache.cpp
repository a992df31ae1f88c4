#include "engine/plan_cache.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "planner/select/layer.hpp"

namespace faltung {
namespace {

// Doubles each time that the pick is still provisional, so that trying again costs ever less.
constexpr std::int64_t first_retry_interval = 256;

Countdown countdown_from(std::int64_t calls) {
  return std::make_shared<std::atomic<std::int64_t>>(calls);
}

// Counts one call. Under capture any choice serves, since a better one cannot be made.
bool serves_call(const ChoicePtr& choice, const CallerStream& caller) {
  return choice && (!choice->calls_left || caller.is_capturing || (*choice->calls_left)-- > 0);
}

std::shared_ptr<Choice> choice_of(const Problem& problem, const Request& request,
                                  const Pick& pick) {
  const bool has_no_fallback =
      problem.options().math.deterministic || (request.strict && !request.pin.empty());
  auto choice = std::make_shared<Choice>(
      Choice{pick.plan, candidate_of(pick.record, pick.is_estimated), request,
             has_no_fallback ? firm_claim_for(problem) : Claim::modest, pick.is_fallback});
  if (pick.rival) choice->rival = rival_of(pick);
  if (pick.is_provisional) {
    choice->retry_interval = first_retry_interval;
    choice->calls_left = countdown_from(first_retry_interval);
  }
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
      warmups_(engine_context.settings.max_plans),
      choices_(engine_context.settings.max_plans) {}

ChoicePtr PlanCache::for_call(const Problem& problem, const PolicyPtr& policy,
                              const CallerStream& caller) {
  const KeyView key = key_of(problem, policy);
  ChoicePtr choice = cached(key);
  if (!serves_call(choice, caller)) return replace(key, choice, caller, true);
  context_.telemetry.add(&Statistics::cache_hits);
  return choice;
}

ChoicePtr PlanCache::for_plan(const Problem& problem, const PolicyPtr& policy,
                              const CallerStream& caller) {
  const KeyView key = key_of(problem, policy);
  ChoicePtr choice = cached(key);
  if (!choice || (choice->calls_left && !caller.is_capturing)) {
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
  if (choice->is_named) return choice;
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
  context_.log(problem,
               fmt::format("falling back from {}: there is no room for its {} bytes of workspace",
                           to_string(choice.candidate), choice.candidate.workspace_bytes));
  Request request = choice.request;
  request.mode = Select::heuristic;
  request.workspace_limit = choice.candidate.workspace_bytes - 1;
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

void PlanCache::forget() {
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
                             bool may_warm_up) {
  const auto layer_lock = lock_layer(key.problem);
  // Another thread may have chosen while this one waited.
  if (ChoicePtr fresh = cached(key);
      fresh && fresh != stale && (may_warm_up ? serves_call(fresh, caller) : !fresh->calls_left)) {
    context_.telemetry.add(&Statistics::cache_hits);
    return fresh;
  }
  Request request = key.policy->request_for(key.problem.pass());
  const Countdown warmup = may_warm_up && !caller.is_capturing ? warmup_of(key.problem) : nullptr;
  if (warmup) {
    request.mode = Select::heuristic;
  } else if (stale && stale->is_warmup) {
    // The buffers grew when more memory was free.
    context_.workspace.trim();
  }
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
  } else if (choice->calls_left && stale != nullptr) {
    choice->retry_interval =
        std::clamp(2 * stale->retry_interval, first_retry_interval, std::int64_t{1} << 40);
    *choice->calls_left = choice->retry_interval;
  }
  return choice;
}

}  // namespace faltung
