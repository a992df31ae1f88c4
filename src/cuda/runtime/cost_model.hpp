// Rough times for GPU algorithms. They only have to put candidates in order and spot hopeless ones.
#pragma once

#include <algorithm>

#include "cuda/runtime/limits.hpp"
#include "faltung/problem.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {

inline constexpr double launch_seconds = 2e-6;

/// The time of moving each tensor once or of the arithmetic, whichever is longer.
inline double floor_seconds(const Problem& problem, const Rates& rates, double flops) {
  return std::max(operand_bytes(problem) / rates.bytes, problem.flops() / flops);
}

}  // namespace faltung::cuda
