// Kernels for f32 images with channels last. They reach each pixel through a table of addresses, in
// which padding is a pixel of zeros, so no tile is copied. The epilogue runs in registers. For
// bf16, the tables are the same, with a pair of channels in the place of each float.
#pragma once

#include <span>

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/loops.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cpu {

/// Where a kernel's sums go, in each pixel from `first_channel` on.
struct IndirectOutput {
  std::span<float* const> pixels;
  Index first_channel = 0;
  Index channels = 0;
  /// For the first channel and those after it. It may be null.
  const float* bias = nullptr;
  /// The kernels apply a short activation, and leave any other to `activate`.
  Epilogue epilogue;
  /// The bytes from an output to what beta multiplies. They wrap around.
  std::uintptr_t to_old = 0;
  /// For bf16 alone. It is f32, starts as the bias does, and may be null.
  const float* scale = nullptr;
  /// For bf16 alone: the bias is f32.
  bool has_wide_bias = false;
};

/// What the taps of some pixels read. A tap that is padding for a whole register tile is skipped.
struct IndirectInput {
  /// For each tap a row of `pitch` addresses, of which the first belong to the output's pixels.
  const float* const* table;
  Index pitch;
  Index taps;
  Range channels;
  const float* zeros;
};

/// One chain of additions for some pixels and one strip of result channels.
struct IndirectProduct {
  IndirectInput input;
  /// By tap and channel, the strip's vectors.
  const float* filter;
  NextBytes next;
  IndirectOutput output;
};

/// Whole sums with the lanes along the image's channels, which suits few result channels, and few
/// pixels under a filter that is not packed.
struct IndirectDots {
  IndirectInput input;
  /// By result channel and tap, the channels. A tap starts after whole vectors.
  const float* filter;
  Index result_stride;
  NextBytes next;
  IndirectOutput output;
};

struct IndirectKernels {
  Index lanes;
  /// Of a strip that fills the registers best. One of 3 vectors is as good.
  Index strip_vectors;
  void (*multiply)(const IndirectProduct&);
  /// It applies any activation, and takes no `to_old`.
  void (*dot)(const IndirectDots&);
  /// Applies, in place, an activation that a kernel has left.
  void (*activate)(const IndirectOutput&);
};

/// The type is that of `activate`'s results.
IndirectKernels indirect_kernels(DType dtype = DType::f32);

}  // namespace faltung::cpu
