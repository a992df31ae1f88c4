// The two kinds of plan behind the direct algorithm.
#pragma once

#include "cpu/tiling/plan_estimate.hpp"
#include "cpu/tiling/toolkit.hpp"

namespace faltung::cpu {

struct DirectRecipe {
  Correlation correlation;
  Toolkit tools;
  /// The most groups in a task, or 0 for any number.
  Index most_groups;
  int threads;
};

/// Forward and backward-data.
PlanEstimate estimate_direct_sweep(const DirectRecipe& recipe);

/// Backward-filter.
PlanEstimate estimate_direct_gradient(const DirectRecipe& recipe);

}  // namespace faltung::cpu
