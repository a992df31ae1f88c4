// Kernels for f32 images with channels last. They reach each pixel through a table of addresses, in
// which padding is a pixel of zeros, so no tile is copied. The epilogue runs in registers.
#pragma once

#include <span>

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/loops.hpp"

namespace faltung::cpu {

/// Where a kernel's sums go. Each pixel has whole vectors from `first_channel` on.
struct IndirectOutput {
  std::span<float* const> pixels;
  Index first_channel = 0;
  /// For the first channel and those after it. It may be null.
  const float* bias = nullptr;
  /// The kernels apply a short activation, and leave any other to `activate`.
  EpilogueOp epilogue;
};

/// One chain of additions for some pixels and one strip of result channels.
struct IndirectProduct {
  /// For each tap a row of `pitch` addresses, of which the first belong to the output's pixels.
  const float* const* inputs;
  Index pitch;
  Index taps;
  Range channels;
  /// By tap and channel, the strip's vectors.
  const float* filter;
  Index vectors;
  /// What a later product will read, to ask the cache for. It may end outside its tensor.
  std::uintptr_t next_address;
  Index next_bytes;
  IndirectOutput output;
};

/// Some results along a row, in all channels of a depthwise layer.
struct IndirectSlide {
  /// Rows of addresses along x, for the runs of neighbouring taps and then for single taps. A run
  /// has a column for each pixel of the image, and a single tap one for each result.
  struct Row {
    const float* const* inputs;
    /// Of its first tap, in a vector's filter.
    Index offset;
  };

  std::span<const Row> runs = {};
  std::span<const Row> single_taps = {};
  /// 3, 5 or 7.
  Index run_taps;
  /// From one result to the next, in the columns of a run: 1 or 2.
  Index result_step;
  /// The results that are summed at once, from slide_widths. It divides the output's pixels.
  Index width;
  /// By vector and tap. Where the channels do not fill the last vector, that overlaps the one
  /// before it.
  const float* filter;
  Index vector_stride;
  Index channels;
  IndirectOutput output;
  /// For each row of the image that the next row of results adds, its start under this one.
  std::span<const std::uintptr_t> next_rows = {};
};

inline constexpr std::array<Index, 3> slide_widths{8, 7, 4};

struct IndirectKernels {
  Index lanes;
  /// Of a strip that fills the registers best. One of 3 vectors is as good.
  Index strip_vectors;
  void (*multiply)(const IndirectProduct&);
  void (*slide)(const IndirectSlide&);
  /// Applies to that many channels, in place, an activation that the others have left.
  void (*activate)(const IndirectOutput&, Index channels);
};

IndirectKernels indirect_kernels();

}  // namespace faltung::cpu
