// A vendor's kernel has no cost model, and one run of it can take seconds. Runs on small parts of
// the problem tell that in a few hundredths of the time.
#pragma once

#include "planner/tune/test_runner.hpp"

namespace faltung {

/// The smaller one first. Empty unless the candidate might be that slow, and takes two parts.
std::vector<SmallRun> plan_small_runs(const CandidateState& candidate, const Problem& problem,
                                      const Backend& backend, std::size_t workspace_limit);

/// The seconds of a whole run, rather too few than too many. It goes by the difference between the
/// two, since a small part may leave most of the device idle.
double extrapolate(const std::vector<SmallRun>& runs, TestRunner& runner, Backend& backend,
                   double time_to_beat);

}  // namespace faltung
