// Transforms that turn the correlation of a small tile into products of single points:
//     result = inverse(image_transform(image) * filter_transform(filter)).
// Each lane is a signal of its own, so they need no shuffles.
#pragma once

#include "cpu/kernels/loops.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cpu {

/// Pairs are height, then width.
struct TransformJob {
  /// Of the image's tile. A height of 1 makes the transform 1-D.
  std::array<Index, 2> sizes;
  /// The values on the side of space that are read or written. Those past them count as zeros.
  std::array<Index, 2> lengths;
  Pointer space;
  std::array<Index, 2> strides;
  Pointer spectrum;
  Index point_stride;
  /// Over the vectors to transform: `from` is in space and `to` in the spectrum.
  std::array<Loop, 2> vectors;
  /// For the FFT: list_roots of each size, and room to work in.
  std::array<Pointer, 2> roots;
  Pointer scratch;
};

struct TransformKernels {
  using Kernel = void (*)(const TransformJob&);
  Kernel image;
  Kernel filter;
  Kernel inverse;
};

/// Sizes are 4, 5 or 6, and lengths 3 or two less than the size. A value makes a point.
TransformKernels winograd_kernels(DType dtype);

/// Sizes have no prime factor above 3, and the width is even. Two values make three points. The
/// scratch memory holds height * (width + 2) vectors.
TransformKernels fft_kernels(DType dtype);

}  // namespace faltung::cpu
