#include "planner/tune/pruning_policy.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace faltung {
namespace {

// A candidate whose optimistic estimate is this many times the best time is not run.
constexpr double hopeless_ratio = 2;
// The same for an estimate from parts of the problem, which waves of blocks can double.
constexpr double extrapolated_ratio = 8;
// An algorithm lists its best first, so this many in a row this far behind speak for the rest.
constexpr int most_laggards = 5;
constexpr double laggard_ratio = 4;
// An outsider is not compiled if that takes longer than this many runs of the best.
constexpr double runs_worth_compiling = 10'000;
constexpr std::size_t favourites = 3;
// The first wave is small, to get a time that spares compiling hopeless ones in the second.
constexpr std::size_t first_wave = 8;
constexpr double first_wave_ratio = 4;
// On Hopper, one race in 500 has a winner that was predicted to be further behind.
constexpr double outclassed_ratio = 1.5;
// Each further config gains less, so it takes a longer run to repay it. In whole models, those that
// this leaves out would gain under 1%.
constexpr std::size_t sure_places = 2;
constexpr double seconds_per_place = 8e-6;
// A detour's part has much the same kernels as the favourite, so the model's errors cancel.
constexpr double long_detour_ratio = 1.2;

}  // namespace

std::string_view reason_not_to_compile(const CandidateState& candidate, double seconds) {
  if (!candidate.config.has_kernels || candidate.plan) return "";
  if (candidate.likely_seconds > outclassed_ratio * seconds)
    return "not timed: the cost model puts it too far behind to compile it";
  if (candidate.place > sure_places &&
      candidate.likely_seconds < double(candidate.place) * seconds_per_place)
    return "not timed: its runs are too short to repay compiling one more config";
  return "";
}

std::vector<CandidateRecord> remove_long_detours(std::vector<CandidateState>& candidates) {
  std::vector<CandidateRecord> removed;
  if (candidates.empty() || !candidates.front().config.has_kernels) return removed;
  const double most_seconds = long_detour_ratio * candidates.front().likely_seconds;
  const auto is_long = [&](const CandidateState& candidate) {
    return candidate.is_in() && candidate.config.is_detour &&
           candidate.likely_seconds > most_seconds;
  };
  for (const CandidateState& candidate : candidates) {
    if (!is_long(candidate)) continue;
    removed.push_back(candidate.record);
    removed.back().reason = "not timed: its copies put it too far behind";
  }
  std::erase_if(candidates, is_long);
  return removed;
}

std::string PruningPolicy::reason_it_cannot_win(const CandidateState& candidate) const {
  if (request.mode == Select::exhaustive) return "";
  if (const double ratio = candidate.config.least_seconds / best_seconds; ratio > hopeless_ratio) {
    return fmt::format("not timed: estimated at {:.0f} times the pick or more", ratio);
  }
  if (const double ratio = candidate.extrapolated_seconds / best_seconds;
      ratio > extrapolated_ratio) {
    return fmt::format("not timed: parts of the problem put it at {:.0f} times the pick", ratio);
  }
  const std::size_t bytes = candidate.record.workspace_bytes;
  if (double(bytes) / bytes_per_second > hopeless_ratio * best_seconds + 100e-6) {
    return fmt::format("not timed: filling its {} bytes of workspace outlasts the pick", bytes);
  }
  return "";
}

std::string PruningPolicy::reason_to_skip(const CandidateState& candidate) const {
  if (request.mode == Select::exhaustive) return "";
  if (std::isinf(best_seconds)) {
    const auto goes_first = [&](const CandidateState& other) {
      const double seconds = std::max(other.likely_seconds, other.extrapolated_seconds);
      return other.is_waiting() && extrapolated_ratio * seconds < candidate.extrapolated_seconds;
    };
    return std::ranges::any_of(candidates, goes_first) ? "not timed: others promise far more" : "";
  }
  if (std::string reason = reason_it_cannot_win(candidate); !reason.empty()) return reason;
  int laggards = 0;
  bool is_first_of_its_precision = true;
  double least_likely_seconds = candidate.likely_seconds;
  for (const CandidateState& other : candidates) {
    if (other.record.outcome != Outcome::timed ||
        other.record.half_accumulation != candidate.record.half_accumulation) {
      continue;
    }
    is_first_of_its_precision = false;
    least_likely_seconds = std::min(least_likely_seconds, other.likely_seconds);
    if (other.algorithm != candidate.algorithm || &other > &candidate) continue;
    laggards = other.record.seconds > laggard_ratio * best_seconds ? laggards + 1 : 0;
  }
  if (is_first_of_its_precision) return "";
  if (laggards >= most_laggards) return "not timed: the configs before it were all far behind";
  // Either time alone would trust the model too far: its order, or its scale on this device.
  const double to_beat = std::max(best_seconds, least_likely_seconds);
  if (const auto reason = reason_not_to_compile(candidate, to_beat); !reason.empty())
    return std::string(reason);
  if (!candidate.plan && candidate.config.compile_seconds > runs_worth_compiling * best_seconds) {
    return "not timed: the pick is too short to repay compiling it";
  }
  return spent_seconds >= request.tuning_seconds ? "not timed: the time for tuning ran out" : "";
}

std::vector<CandidateState*> PruningPolicy::next_wave() const {
  const bool is_first = std::isinf(best_seconds) && request.mode != Select::exhaustive;
  std::vector<CandidateState*> wave;
  for (CandidateState& candidate : candidates) {
    if (!candidate.is_waiting() || !reason_to_skip(candidate).empty()) continue;
    if (is_first && !wave.empty()) {
      const bool is_far =
          candidate.likely_seconds > first_wave_ratio * wave.front()->likely_seconds;
      if (is_far || wave.size() == first_wave) break;
      if (!reason_not_to_compile(candidate, wave.front()->likely_seconds).empty()) continue;
      if (wave.size() >= favourites && candidate.config.compile_seconds > 0) continue;
    }
    wave.push_back(&candidate);
  }
  return wave;
}

}  // namespace faltung
