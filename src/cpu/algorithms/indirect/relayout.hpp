// Runs a pass on tensors with channels first by way of copies with channels last. It takes a few
// samples at a time, so that the copies stay in the cache.
#pragma once

#include <optional>

#include "cpu/tiling/plan_estimate.hpp"

namespace faltung::cpu {

/// The problem of the copies, if it needs any and a sample is not too large.
std::optional<Problem> with_channels_last(const Problem& problem);

/// Whether it has enough products for each element that is copied.
bool repays_copies(const Problem& problem);

/// `inner` is that problem, and `of_inner` makes a PreparingPlan.
PlanEstimate estimate_relayout(const Problem& problem, const Problem& inner,
                               const PlanEstimate& of_inner);

}  // namespace faltung::cpu
