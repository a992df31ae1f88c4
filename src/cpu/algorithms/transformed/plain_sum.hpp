// What Winograd and the FFT fall back on for a whole call: the plain sum that the cost model likes
// best.
#pragma once

#include "cpu/algorithms/transformed/tiler.hpp"

namespace faltung::cpu {

struct PlainSum {
  explicit PlainSum(const TransformRecipe& recipe);

  ExecutablePtr plan;
  /// Of all threads together.
  double cycles = 0;
};

/// False only if an operand surely holds a finite value that is no integer. Sums of integers must
/// be exact, which no transform's are.
bool may_hold_only_integers(const Volume& first, const Volume& second, DType dtype);

}  // namespace faltung::cpu
