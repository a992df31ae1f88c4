// The arithmetic of streaming passes. Each array covers `count` in whole vectors.
#pragma once

#include <array>

#include "cpu/kernels/loops.hpp"
#include "problem/geometry.hpp"

namespace faltung::cpu {

/// y = function((x - means) * scales + shifts + factors * addends), in floats or doubles, without
/// the arrays that are null. y may be x or an addend.
struct ValueMap {
  Pointer x;
  Pointer y;
  Epilogue function = {};
  Pointer means = {};
  Pointer scales = {};
  Pointer shifts = {};
  std::array<Pointer, 2> addends = {};
  std::array<double, 2> factors = {};
};

struct StreamKernels {
  /// Adds values - pivots to the sums, and its square to the squares.
  void (*add_moments)(const float* values, const float* pivots, float* sums, float* squares,
                      Index count);
  void (*add_values)(const float* values, float* sums, Index count);
  void (*multiply_values)(const float* values, const float* scales, float* results, Index count);
  void (*map)(const ValueMap& map, Index count);
  /// Normalises `count` pixels of floats, `pitch` apart, ahead of each channel's scale and shift.
  void (*normalize_pixels)(const PixelNorm& norm, const ValueMap& map, Index count, Index pitch,
                           Index channels);
  /// Copies whole cache lines without reading `to` first. `end_writes` shows them to other threads.
  void (*write_lines)(const std::byte* from, std::byte* to, Index bytes);
  void (*end_writes)();
};

StreamKernels stream_kernels();

/// Whether the kernels can work on a run where it lies, and so compute while memory delivers.
inline bool needs_no_copy(Pointer run, Index count) {
  return run.element_bytes >= Index(sizeof(float)) && count * run.element_bytes % line_bytes == 0;
}

}  // namespace faltung::cpu
