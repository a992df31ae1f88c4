// Ways to time work: quickly, to rank it, and carefully, to report it.
#pragma once

#include <vector>

#include "algorithm/algorithm.hpp"
#include "runtime/backend.hpp"

namespace faltung {

struct Timing {
  /// The least of its samples.
  double seconds;
  /// The same, unless other work disturbed them all. Then it is what the time may be without that.
  double at_best;
  /// The least of Sample::queueing.
  double queueing = 0;
};

/// Of a few runs after a warm-up. It stops early once the work is clearly slower than
/// `time_to_beat`, and goes on for a while if its samples are disturbed.
Timing race_time(Backend& backend, const Work& work, double time_to_beat);

/// For each, from rounds in which they take turns, for about `seconds_each` at most. Empty if there
/// is nothing to compare, or `one_run` takes so many seconds that noise does not matter.
std::vector<Timing> time_in_turns(Backend& backend, const std::vector<Work>& works, double one_run,
                                  double seconds_each);

/// The same on `stream`, for work that may allocate, and may plan in its first run.
std::vector<Timing> time_as_calls(Backend& backend, const std::vector<Work>& works, Stream stream,
                                  double seconds_each);

/// The median seconds of many runs, rotating over more tensors than the device's cache holds.
double benchmark_time(Backend& backend, Heap& heap, const Problem& problem, const Executable& plan,
                      void* workspace);

}  // namespace faltung
