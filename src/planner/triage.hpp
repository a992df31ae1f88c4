// Which runners `tune` spends time on. An exhaustive race spends it on all.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "planner/request.hpp"
#include "planner/roster.hpp"

namespace faltung {

/// Empty unless the runner needs kernels and is unlikely to gain enough over `seconds` for that.
std::string_view reason_not_to_compile(const Runner& runner, double seconds);

/// Takes out the detours that are not worth tuning their parts, and returns their standings.
std::vector<Standing> remove_long_detours(std::vector<Runner>& runners);

/// A race at one moment.
struct Triage {
  /// Empty unless the runner could not win, with any time and memory to spare.
  std::string reason_to_despair(const Runner& runner) const;
  /// Empty if the runner deserves a run.
  std::string reason_to_skip(const Runner& runner) const;
  /// The runners to plan together, and then to time.
  std::vector<Runner*> next_wave() const;

  const Request& request;
  /// In the cost model's order.
  std::span<Runner> runners;
  double bytes_per_second;
  /// Infinite until one has been timed.
  double best_seconds;
  double spent_seconds;
};

}  // namespace faltung
