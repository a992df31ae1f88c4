// What a transform falls back on for a whole call: the plan that the cost model likes best.
#pragma once

#include "cpu/algorithms/transformed/tiler.hpp"

namespace faltung::cpu {

struct Fallback {
  /// A plain sum, unless it `may_transform` in tiles.
  Fallback(const Problem& problem, double cache_bytes, bool may_transform = false);

  ExecutablePtr plan;
  /// Of all threads together.
  double cycles = 0;
};

/// False only if an operand surely holds a finite value that is no integer. Sums of integers must
/// be exact, which no transform's are.
bool may_hold_only_integers(const Volume& first, const Volume& second, DType dtype);

}  // namespace faltung::cpu
