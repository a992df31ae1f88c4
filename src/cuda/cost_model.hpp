// Rough times for GPU algorithms. They only have to put candidates in order and spot hopeless ones,
// so the rates are those of a Hopper multiprocessor on every GPU, and on the high side.
#pragma once

#include <algorithm>

#include "faltung/problem.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {

inline constexpr double launch_seconds = 2e-6;

/// Per second.
struct Rates {
  double bytes;
  double plain_flops;
  /// For two-byte types.
  double tensor_flops;
};

constexpr Rates rates_of(int multiprocessors) {
  return {3e10 * multiprocessors, 5e11 * multiprocessors, 6e12 * multiprocessors};
}

/// The time of moving each tensor once or of the arithmetic, whichever is longer.
inline double floor_seconds(const Problem& problem, const Rates& rates, double flops) {
  return std::max(operand_bytes(problem) / rates.bytes, problem.flops() / flops);
}

}  // namespace faltung::cuda
