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

class Handover;
class Slices;

struct Request {
  bool may_time() const { return may_run && (mode != Select::heuristic || is_first_round); }

  Select mode = Select::tune;
  Retune retune = Retune::when_far;
  double tuning_seconds = 1;
  std::string pin = {};
  bool strict = false;
  std::size_t workspace_limit = std::numeric_limits<std::size_t>::max();
  std::shared_ptr<const HostKernel> host = {};
  /// Work on the filter alone is done ahead, so it is not timed.
  bool prepares_filter = false;
  /// See MayCapture.
  bool may_capture = false;
  /// False while a graph is being captured. Then nothing is timed or checked.
  bool may_run = true;
  /// The caller's, whose queued work would upset timing.
  std::optional<Stream> busy_stream = {};
  /// A config of ours that has passed on another size may then need no further check, and a large
  /// problem may follow the ranking of its reduced one.
  bool is_deferred = false;
  /// With it, the selection may throw Paused, and goes on when it is asked for again.
  Slices* slices = nullptr;
  /// For a selection on a thread of its own, which leaves the device to the program's threads.
  Handover* handover = nullptr;
  /// With the heuristic mode: the one candidate that is likeliest to win is timed, and races the
  /// host.
  bool is_first_round = false;
  /// The problem is_shorter_than_planning, and may never come again.
  bool is_transient = false;
  /// The caller's stream is capturing a graph, so neither it nor the caller's memory can be used.
  bool is_beside_capture = false;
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
  /// For such a one, no ranking was near, or for a transient size nothing of ours was ready.
  bool wants_first_round = false;
  /// Why the pick of a near size's finished race could not run. Sizes with the same reason need
  /// the same work.
  std::string obstacle = {};
};

}  // namespace faltung
