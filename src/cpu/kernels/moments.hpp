// The arithmetic of norms, on floats in the cache. Each array covers `count` in whole vectors.
#pragma once

#include "problem/geometry.hpp"

namespace faltung::cpu {

struct MomentKernels {
  /// Adds values - pivots to the sums, and its square to the squares.
  void (*add)(const float* values, const float* pivots, float* sums, float* squares, Index count);
  /// values = (values - means) * scales + shifts
  void (*normalize)(float* values, const float* means, const float* scales, const float* shifts,
                    Index count);
  /// Normalises `count` pixels, `pitch` apart, and applies a scale and a shift for each channel.
  void (*normalize_pixels)(const PixelNorm& norm, float* values, Index count, Index pitch,
                           Index channels, const float* scales, const float* shifts);
};

MomentKernels moment_kernels();

}  // namespace faltung::cpu
