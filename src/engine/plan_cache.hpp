// Keeps one device's choices ready, and decides when the planner makes one again. Safe to share
// between threads. What it does for deferred tuning is in deferred_choices.cpp.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "engine/choice.hpp"
#include "engine/engine_context.hpp"
#include "engine/policy.hpp"
#include "engine/tuning_queue.hpp"
#include "planner/planner.hpp"
#include "runtime/keyed_mutex.hpp"
#include "runtime/lru.hpp"

namespace faltung {

/// The stream that a choice is wanted for.
struct CallerStream {
  std::optional<Stream> stream = {};
  bool is_capturing = false;
};

class PlanCache {
 public:
  PlanCache(const DeviceContext& context, Registry registry, EngineContext& engine_context);

  /// Allocates nothing when the choice is ready.
  ChoicePtr for_call(const Problem& problem, const PolicyPtr& policy, const CallerStream& caller);
  ChoicePtr for_plan(const Problem& problem, const PolicyPtr& policy, const CallerStream& caller);
  ChoicePtr for_candidate(const Problem& problem, const Policy& policy, const Candidate& candidate);
  /// The same choice made again, for runs whose filter is prepared. A named candidate stays.
  ChoicePtr for_prepared_filter(const ChoicePtr& choice, const Problem& problem, Stream stream);
  /// The same candidate for the caller's present threads, with no timing. Null if it cannot be had.
  ChoicePtr for_present_threads(const Choice& choice, const Problem& problem);
  /// The next in the ranking that needs less workspace, or ours in the place of the host's kernel.
  ChoicePtr fallback_of(const Choice& choice, const Problem& problem, const CallerStream& caller);
  std::vector<Candidate> list(const Problem& problem, const PolicyPtr& policy);
  void compile(std::span<const Problem> problems, const PolicyPtr& policy);
  /// For each problem that is pending, a function that tunes it.
  std::vector<std::function<void()>> pending();
  bool defers(const Problem& problem, const Policy& policy) const;
  void forget();
  /// Ends the work on other threads, for good.
  void close() { queue_.close(); }

  const Planner& planner() const { return planner_; }

 private:
  /// Looks a choice up without copying its problem.
  struct KeyView {
    const Problem& problem;
    const PolicyPtr& policy;
    int threads;
  };
  struct Key {
    Problem problem;
    PolicyPtr policy;
    int threads;
    operator KeyView() const { return {problem, policy, threads}; }
    bool operator==(const Key& other) const { return *this == KeyView(other); }
    bool operator==(KeyView other) const {
      return threads == other.threads && problem == other.problem &&
             (policy == other.policy || *policy == *other.policy);
    }
  };
  struct KeyHash {
    using is_transparent = void;
    std::size_t operator()(KeyView key) const { return key.problem.hash() ^ key.policy->hash; }
  };

  KeyView key_of(const Problem& problem, const PolicyPtr& policy) const {
    return {problem, policy, context_.backend.threads()};
  }
  KeyedMutex::Lock lock_layer(const Problem& problem);
  ChoicePtr cached(KeyView key);
  void remember(KeyView key, ChoicePtr choice);
  ChoicePtr replace(KeyView key, const ChoicePtr& stale, const CallerStream& caller,
                    bool is_for_call);
  ChoicePtr defer(KeyView key, const Choice* stale, const DeviceTurn& turn,
                  bool may_be_transient = false);
  void hurry_all_pending(const DeviceTurn& turn);
  ChoicePtr finish_tasks(KeyView key, ChoicePtr choice, const DeviceTurn& turn);
  void tune_pending(const Key& key);
  Countdown warmup_of(const Problem& problem);
  std::shared_ptr<Choice> select(const Problem& problem, const Request& request,
                                 const CallerStream& caller, const Choice* stale);

  DeviceContext context_;
  std::int64_t warmup_calls_;
  Planner planner_;
  TuningQueue queue_;
  /// Threads that meet one layer wait for one choice, which may serve them all, whatever their
  /// sizes.
  KeyedMutex layers_;
  /// Guards what follows. It is never held while the planner works.
  std::mutex mutex_;
  Lru<std::string, Countdown> warmups_;
  Lru<Key, ChoicePtr, KeyHash> choices_;
};

}  // namespace faltung
