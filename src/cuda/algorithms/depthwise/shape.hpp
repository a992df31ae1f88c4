// What the depthwise kernels know when they compile.
#pragma once

#include "cuda/device/window.hpp"

namespace faltung::cuda {

inline constexpr int depthwise_threads = 128;

/// A packed filter is [group of channel vectors][input channel][tap][vector][channel], in the
/// compute type: a warp's loads are contiguous, and each tap lies at a constant offset.
inline constexpr int vectors_per_filter_group = 32;

/// How a thread reaches its elements of a row.
struct RowAccess {
  /// Neighbouring channels of the image that is written, or of dy.
  int channels = 1;
  /// The columns that one access may move, or 0 if they are not contiguous.
  int columns = 0;
  int column_stride = 1;
  int fan_in = 1;
  int fan_out = 1;
};

struct DepthwiseShape {
  static constexpr const char* name = "DepthwiseShape";

  Window axes[3];
  RowAccess in;
  RowAccess out;
  /// In place, the weights come from the caller's filter, in which the taps lie `tap_step` apart.
  int is_in_place = 0;
  int tap_step = 0;
  EpilogueKind epilogue_kind;
  /// Unless this is 0, a sweep sets its sums aside after this many blocks of taps.
  int blocks_per_chain = 0;
  PrologueKind prologue = {};

  constexpr bool is_planar() const { return out.columns > 0; }
  constexpr int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  constexpr int blocks() const { return taps() / axes[1].block / axes[2].block; }
};

}  // namespace faltung::cuda
