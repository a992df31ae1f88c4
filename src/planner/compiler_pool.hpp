// Runs compilations side by side.
#pragma once

#include <vector>

#include "algorithm/algorithm.hpp"
#include "planner/site.hpp"

namespace faltung {

/// Each kernel is compiled once. A failure is left for planning to meet again and report. Throws
/// Interrupted, after the compilations that have begun.
void compile_all(const Site& site, std::vector<Compilation> compilations);

}  // namespace faltung
