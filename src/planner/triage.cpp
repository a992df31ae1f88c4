#include "planner/triage.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace faltung {
namespace {

// A candidate whose optimistic estimate is this many times the best time is not run.
constexpr double hopeless_ratio = 2;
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

std::string_view reason_not_to_compile(const Runner& runner, double seconds) {
  if (!runner.config.has_kernels || runner.plan) return "";
  if (runner.likely_seconds > outclassed_ratio * seconds)
    return "not timed: the cost model puts it too far behind to compile it";
  if (runner.place > sure_places &&
      runner.likely_seconds < double(runner.place) * seconds_per_place)
    return "not timed: its runs are too short to repay compiling one more config";
  return "";
}

std::vector<Standing> remove_long_detours(std::vector<Runner>& runners) {
  std::vector<Standing> removed;
  if (runners.empty() || !runners.front().config.has_kernels) return removed;
  const double most_seconds = long_detour_ratio * runners.front().likely_seconds;
  const auto is_long = [&](const Runner& runner) {
    return runner.is_in() && runner.config.is_detour && runner.likely_seconds > most_seconds;
  };
  for (const Runner& runner : runners) {
    if (!is_long(runner)) continue;
    removed.push_back(runner.standing);
    removed.back().reason = "not timed: its copies put it too far behind";
  }
  std::erase_if(runners, is_long);
  return removed;
}

std::string Triage::reason_to_despair(const Runner& runner) const {
  if (request.mode == Select::exhaustive) return "";
  if (const double ratio = runner.config.least_seconds / best_seconds; ratio > hopeless_ratio) {
    return fmt::format("not timed: estimated at {:.0f} times the pick or more", ratio);
  }
  const std::size_t bytes = runner.standing.workspace_bytes;
  if (double(bytes) / bytes_per_second > hopeless_ratio * best_seconds + 100e-6) {
    return fmt::format("not timed: filling its {} bytes of workspace outlasts the pick", bytes);
  }
  return "";
}

std::string Triage::reason_to_skip(const Runner& runner) const {
  if (request.mode == Select::exhaustive || std::isinf(best_seconds)) return "";
  if (std::string reason = reason_to_despair(runner); !reason.empty()) return reason;
  int laggards = 0;
  bool is_first_of_its_precision = true;
  double least_likely_seconds = runner.likely_seconds;
  for (const Runner& other : runners) {
    if (other.standing.outcome != Outcome::timed ||
        other.standing.half_accumulation != runner.standing.half_accumulation) {
      continue;
    }
    is_first_of_its_precision = false;
    least_likely_seconds = std::min(least_likely_seconds, other.likely_seconds);
    if (other.algorithm != runner.algorithm || &other > &runner) continue;
    laggards = other.standing.seconds > laggard_ratio * best_seconds ? laggards + 1 : 0;
  }
  if (is_first_of_its_precision) return "";
  if (laggards >= most_laggards) return "not timed: the configs before it were all far behind";
  // Either time alone would trust the model too far: its order, or its scale on this device.
  const double to_beat = std::max(best_seconds, least_likely_seconds);
  if (const auto reason = reason_not_to_compile(runner, to_beat); !reason.empty())
    return std::string(reason);
  if (!runner.plan && runner.config.compile_seconds > runs_worth_compiling * best_seconds) {
    return "not timed: the pick is too short to repay compiling it";
  }
  return spent_seconds >= request.tuning_seconds ? "not timed: the time for tuning ran out" : "";
}

std::vector<Runner*> Triage::next_wave() const {
  const bool is_first = std::isinf(best_seconds) && request.mode != Select::exhaustive;
  std::vector<Runner*> wave;
  for (Runner& runner : runners) {
    if (!runner.is_waiting() || !reason_to_skip(runner).empty()) continue;
    if (is_first && !wave.empty()) {
      const bool is_far = runner.likely_seconds > first_wave_ratio * wave.front()->likely_seconds;
      if (is_far || wave.size() == first_wave) break;
      if (!reason_not_to_compile(runner, wave.front()->likely_seconds).empty()) continue;
      if (wave.size() >= favourites && runner.config.compile_seconds > 0) continue;
    }
    wave.push_back(&runner);
  }
  return wave;
}

}  // namespace faltung
