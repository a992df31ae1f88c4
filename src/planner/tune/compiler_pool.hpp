// Runs compilations side by side.
#pragma once

#include <vector>

#include "algorithm/algorithm.hpp"
#include "planner/device_context.hpp"

namespace faltung {

/// Each kernel is compiled once. A failure is left for planning to meet again and report. Throws
/// Interrupted, after the compilations that have begun. Background work keeps to its share of
/// cores.
void compile_all(const DeviceContext& context, std::vector<Compilation> compilations);

}  // namespace faltung
