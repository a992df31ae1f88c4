// What the planner is asked for, and what it answers.
#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include "algorithm/algorithm.hpp"
#include "store/record.hpp"

namespace faltung {

class Slices;

struct Request {
  Select mode = Select::tune;
  Retune retune = Retune::when_far;
  double tuning_seconds = 1;
  std::string pin = {};
  bool strict = false;
  std::size_t workspace_limit = std::numeric_limits<std::size_t>::max();
  std::shared_ptr<const HostKernel> host = {};
  /// Work on the filter alone is done ahead, so it is not timed.
  bool prepares_filter = false;
  /// False while a graph is being captured. Then nothing is timed or checked.
  bool may_run = true;
  /// The caller's, whose queued work would upset timing.
  std::optional<Stream> busy_stream = {};
  /// A config of ours that has passed on a near size then needs no further check, and a large
  /// problem may follow the ranking of its reduced one.
  bool is_deferred = false;
  /// With it, the selection may throw Paused, and goes on when it is asked for again.
  Slices* slices = nullptr;
};

struct Pick {
  CandidateRecord record;
  ExecutablePtr plan;
  /// Its time is not one that was measured on this problem.
  bool is_estimated = false;
  /// Where it came from, for the log.
  std::string origin = {};
  /// It could not be checked, memory ran short or timing was disturbed: choosing again later may do
  /// better.
  bool is_provisional = false;
  /// It breaks the pin, or a faster one was too large.
  bool is_fallback = false;
  /// Of the engine's best and the host's kernel, the one that lost.
  std::optional<CandidateRecord> rival = {};
  /// It was made without a race that its problem needs.
  bool is_untuned = false;
};

}  // namespace faltung
