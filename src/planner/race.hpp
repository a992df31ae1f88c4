// One race: plan the entries, time those with a chance, and check the fastest until one is right.
#pragma once

#include <vector>

#include "planner/planner.hpp"

namespace faltung {

/// An entry that comes with a reason is out already. Throws Error when all end up out.
Ranking race(Backend& backend, const Problem& problem, std::vector<Entry> entries);

}  // namespace faltung
