// A depthwise correlation with a group in each lane. A pixel is one vector, and each that is loaded
// serves all the taps along its row that meet it.
#pragma once

#include <span>

#include "cpu/kernels/loops.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cpu {

/// The results of a row that are summed at once.
inline constexpr Index slide_strip = 8;

/// Along x, the image and the filter have no gaps between their vectors.
struct Slide {
  Pointer image;
  Pointer filter;
  Pointer sums;
  /// The start of each strip: `from` in the image and `to` in the sums.
  std::span<const Offsets> strips;
  /// The start of each run of neighbouring taps, and the taps that are in none: `from` in the image
  /// and `to` in the filter.
  std::span<const Offsets> runs;
  std::span<const Offsets> single_taps;
  /// 3, 5 or 7.
  Index run_taps;
  /// From one result to the next, in pixels of the image: 1 or 2.
  Index result_step;
  Index sum_stride;
};

using SlideKernel = void (*)(const Slide&);

SlideKernel slide_kernel(DType dtype);

}  // namespace faltung::cpu
