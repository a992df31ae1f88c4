// Two ways to time a plan: quickly, to rank it, and carefully, to report it.
#pragma once

#include "algorithm/algorithm.hpp"
#include "runtime/backend.hpp"

namespace faltung {

/// The least seconds of a few runs on the same tensors. It stops early once the plan is clearly
/// slower than `time_to_beat`.
double race_time(Backend& backend, const Executable& plan, const Tensors& tensors, void* workspace,
                 double time_to_beat);

/// The median seconds of many runs, rotating over more tensors than the device's cache holds.
double benchmark_time(Backend& backend, const Problem& problem, const Executable& plan);

}  // namespace faltung
