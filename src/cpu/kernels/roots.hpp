// What the FFT's kernels and the makers of their tables agree on.
#pragma once

#include <cmath>
#include <numbers>
#include <vector>

#include "cpu/kernels/loops.hpp"

namespace faltung::cpu {

/// exp(-i pi k / size) for k below 2 * size, as pairs.
template <class Real>
std::vector<Real> list_roots(Index size) {
  std::vector<Real> roots;
  for (Index power = 0; power < 2 * size; ++power) {
    const double angle = -std::numbers::pi * double(power) / double(size);
    roots.insert(roots.end(), {Real(std::cos(angle)), Real(std::sin(angle))});
  }
  return roots;
}

/// Of the first step on a signal of that length.
constexpr int radix_for(Index length) { return length % 3 == 0 ? 3 : (length % 4 == 0 ? 4 : 2); }

/// The frequency that a transform leaves at that position.
constexpr Index frequency_at(Index position, Index length) {
  if (length == 1) return 0;
  const Index part = length / radix_for(length);
  return position / part + radix_for(length) * frequency_at(position % part, part);
}

/// The least multiple of `smallest`, from `least` on, by a factor that has no prime above 3.
constexpr Index smooth_size(Index least, Index smallest) {
  Index best = 0;
  for (Index threes = smallest; threes / 3 < least || threes == smallest; threes *= 3) {
    Index size = threes;
    while (size < least) size *= 2;
    if (best == 0 || size < best) best = size;
  }
  return best;
}

}  // namespace faltung::cpu
