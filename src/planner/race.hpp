// One race: plan and time the runners with a chance, and check the fastest until one is right.
#pragma once

#include <vector>

#include "planner/request.hpp"
#include "planner/roster.hpp"
#include "planner/site.hpp"

namespace faltung {

struct RaceResult {
  std::vector<Standing> standings;
  Pick winner;
};

/// Runners come in the cost model's order. One with parts comes planned, and one may come with a
/// time or a bar from an earlier race. Throws OutOfMemory when the race's own tensors do not fit,
/// and Error when all runners end up out.
RaceResult race(const Site& site, const Problem& problem, const Request& request,
                std::vector<Runner> runners);

}  // namespace faltung
