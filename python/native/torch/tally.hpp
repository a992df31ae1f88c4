// What one pass of one layer has done so far, for the summary. The GIL guards it.
#pragma once

#include "../bindings.hpp"

namespace faltung::python {

inline bool is_host(const Candidate& candidate) { return candidate.algorithm == host_algorithm; }

struct Tally {
  void count(const Plan& ran) {
    ++calls;
    const Candidate& pick = ran.candidate();
    if (!plan || &plan->candidate() != &pick) plan = ran;
    const std::optional<Candidate>& rival = ran.rival();
    if (!rival || !rival->seconds) return;
    const double picked = pick.seconds.value_or(0);
    const double other = rival->seconds.value_or(0);
    ++timed_calls;
    own_seconds += is_host(pick) ? other : picked;
    host_seconds += is_host(pick) ? picked : other;
    saved_seconds += is_host(pick) ? 0 : other - picked;
  }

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

}  // namespace faltung::python
