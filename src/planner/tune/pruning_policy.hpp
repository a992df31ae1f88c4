// Which candidates `tune` spends time on. An exhaustive race spends it on all.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "planner/request.hpp"
#include "planner/select/candidate_source.hpp"

namespace faltung {

/// Empty unless the candidate needs kernels and is unlikely to gain enough over `seconds` for that.
std::string_view reason_not_to_compile(const CandidateState& candidate, double seconds);

/// Takes out the detours that are not worth tuning their parts, and returns their records.
std::vector<CandidateRecord> remove_long_detours(std::vector<CandidateState>& candidates);

/// A race at one moment.
struct PruningPolicy {
  /// Empty unless the candidate could not win, with any time and memory to spare.
  std::string reason_it_cannot_win(const CandidateState& candidate) const;
  /// Empty if the candidate deserves a run.
  std::string reason_to_skip(const CandidateState& candidate) const;
  /// The candidates to plan together, and then to time.
  std::vector<CandidateState*> next_wave() const;

  const Request& request;
  /// In the cost model's order.
  std::span<CandidateState> candidates;
  double bytes_per_second;
  /// Infinite until one has been timed.
  double best_seconds;
  double spent_seconds;
};

}  // namespace faltung
