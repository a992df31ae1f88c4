// Asks a device's algorithms what they can do for a problem. It plans and runs nothing.
#pragma once

#include <string>
#include <vector>

#include "algorithm/algorithm.hpp"
#include "faltung/engine.hpp"
#include "planner/select/pin.hpp"
#include "store/record.hpp"

namespace faltung {

/// A candidate's plan for a part of the problem, which has that share of the work.
struct SmallRun {
  double share;
  ExecutablePtr plan;
};

/// A candidate on its way through a selection.
struct CandidateState {
  CandidateRecord record;
  /// Null for an algorithm's refusal.
  const Algorithm* algorithm = nullptr;
  Config config = {};
  /// With its parts.
  double likely_seconds = 0;
  /// In its algorithm's offer, from 1.
  std::size_t place = 1;
  ExecutablePtr plan = nullptr;
  /// Until they have run, and then what they say of a whole run, if that is long.
  std::vector<SmallRun> small_runs = {};
  double extrapolated_seconds = 0;

  bool is_in() const { return record.outcome <= Outcome::timed; }
  bool is_waiting() const { return record.outcome == Outcome::untimed; }
  /// It is out for want of memory, although the limit allows it.
  bool ran_short_under(std::size_t workspace_limit) const {
    return record.outcome == Outcome::over_budget && record.workspace_bytes <= workspace_limit;
  }
  void drop(Outcome outcome, std::string reason);
  /// Throws Error.
  void make_plan(const Problem& problem, const std::vector<ExecutablePtr>& parts = {});
  /// A digest of the kernels that its plan has, which may differ with the sizes.
  std::string kernels_for(const Problem& problem) const;
  /// Drops it if its workspace is over the limit.
  void hold_to(std::size_t workspace_limit);
};

/// Throws Error with each one's reason.
[[noreturn]] void fail_all(const Problem& problem, const std::vector<CandidateState>& candidates);

class CandidateSource {
 public:
  explicit CandidateSource(Registry registry) : registry_(std::move(registry)) {}

  /// The candidates that the pin allows, in the cost model's order, and then the refusals.
  std::vector<CandidateState> enter(const Problem& problem, const Pin& pin,
                                    bool asks_vendors = true) const;
  /// The candidate that a ranking names. It is out unless it is right for this problem.
  CandidateState recall(const Problem& problem, const CandidateRecord& record) const;
  Support supports(const Problem& problem, const Pin& pin) const;

 private:
  const Algorithm* find(std::string_view name) const;
  void enter_offer(std::vector<CandidateState>& candidates, const Problem& problem,
                   std::vector<CandidateState> offered, const Pin& pin,
                   bool asks_vendors = true) const;
  void enter_pinned(std::vector<CandidateState>& candidates, const Problem& problem,
                    const Pin& pin) const;

  Registry registry_;
};

}  // namespace faltung
