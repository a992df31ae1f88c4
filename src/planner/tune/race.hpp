// One race: plan and time the candidates with a chance, and check the fastest until one is right.
#pragma once

#include <vector>

#include "planner/device_context.hpp"
#include "planner/request.hpp"
#include "planner/select/candidate_source.hpp"

namespace faltung {

struct RaceResult {
  std::vector<CandidateRecord> candidates;
  Pick winner;
};

/// Candidates come in the cost model's order. One with parts comes planned, and one may come with a
/// time or a bar from an earlier race. Throws OutOfMemory when the race's own tensors do not fit,
/// and Error when all candidates end up out.
RaceResult race(const DeviceContext& context, const Problem& problem, const Request& request,
                std::vector<CandidateState> candidates);

}  // namespace faltung
