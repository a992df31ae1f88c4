// What one pass of one layer has done so far, for the summary.
#pragma once

#include "faltung/faltung.hpp"
#include "state_lock.hpp"

namespace faltung::python {

inline bool is_host(const Candidate& candidate) { return candidate.algorithm == host_algorithm; }

class Tally {
 public:
  struct Totals {
    std::uint64_t calls = 0;
    /// Those that the engine could not take, and why not.
    std::uint64_t delegated = 0;
    std::string refusal;
    /// Those whose two times are known, and the sums of those times.
    std::uint64_t timed_calls = 0;
    double own_seconds = 0;
    double host_seconds = 0;
    double saved_seconds = 0;
    /// The latest.
    std::optional<Plan> plan;
  };

  Totals totals() const {
    const std::scoped_lock lock(state_mutex);
    return totals_;
  }

  /// With 0 `calls` it only notes what the next call will run.
  void count(const Plan& plan, int calls = 1) {
    const Candidate& pick = plan.candidate();
    // It is dropped after the lock.
    std::optional<Plan> earlier;
    const std::scoped_lock lock(state_mutex);
    totals_.calls += calls;
    if (!totals_.plan || &totals_.plan->candidate() != &pick)
      earlier = std::exchange(totals_.plan, plan);
    const std::optional<Candidate>& rival = plan.rival();
    if (!rival || !rival->seconds) return;
    // The times of a first round would blur those of the pick that stays.
    if (has_final_times_ && plan.is_pending()) return;
    if (!plan.is_pending() && !std::exchange(has_final_times_, true)) {
      totals_.timed_calls = 0;
      totals_.own_seconds = totals_.host_seconds = totals_.saved_seconds = 0;
    }
    const double picked = pick.seconds.value_or(0);
    const double other = rival->seconds.value_or(0);
    ++totals_.timed_calls;
    totals_.own_seconds += is_host(pick) ? other : picked;
    totals_.host_seconds += is_host(pick) ? picked : other;
    totals_.saved_seconds += is_host(pick) ? 0 : other - picked;
  }

  /// For a layer of a Sequence, which has no plan.
  void count_call() {
    const std::scoped_lock lock(state_mutex);
    ++totals_.calls;
  }

  void count_delegation() {
    const std::scoped_lock lock(state_mutex);
    ++totals_.calls;
    ++totals_.delegated;
  }

  void set_refusal(std::string refusal) {
    const std::scoped_lock lock(state_mutex);
    totals_.refusal = std::move(refusal);
  }

 private:
  Totals totals_;
  bool has_final_times_ = false;
};

}  // namespace faltung::python
