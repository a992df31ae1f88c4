// The arithmetic of norms in training, on floats. Each array covers `count` in whole vectors.
#pragma once

#include <array>

#include "faltung/streaming.hpp"
#include "problem/geometry.hpp"

namespace faltung::cpu {

/// A part of a NormPass, with an element of each array for each value. It has x and y.
struct NormRun {
  std::array<float*, NormPass::slots> arrays;
  NormPass::Result result;
  Epilogue function;
};

/// One pixel of a layer norm. x is overwritten, and dy turns into dx.
struct PixelGradient {
  float* x;
  float* dy;
  const float* scales;
  float* scale_sums;
  float* shift_sums;
  float epsilon;
};

struct NormGradientKernels {
  /// Writes y.
  void (*map)(const NormRun& run, Index count);
  /// Adds the terms of y to both sums.
  void (*add_products)(const NormRun& run, Index count);
  void (*differentiate_pixel)(const PixelGradient& pixel, Index channels);
};

NormGradientKernels norm_gradient_kernels();

}  // namespace faltung::cpu
