// The arguments of dots.cuh, shared by the host and the device.
#pragma once

#include "cuda/device/arguments.hpp"

namespace faltung::cuda {

inline constexpr int dot_threads = 256;
/// Those of space, and one more that is summed whole.
inline constexpr int dot_axes = 4;

/// Output `o` and tap `t` meet the image at `(o * stride + t * dilation - pad) / upsample`, where
/// that is a whole number.
struct DotAxis {
  /// Which of the task's positions is its own. The axis that is summed whole has none.
  int position;
  int taps;
  /// Times `upsample`.
  int size;
  int stride;
  Divisor dilation;
  int pad;
  Index image_stride;
  Index filter_stride;
  Index out_stride;
  Divisor upsample = {};
  /// Every `tap_step`th tap meets the image, at every `image_step`th place. The first is `turn`
  /// times the missing distance away, where that counts in steps of `upsample / tap_step`.
  Divisor tap_step = {};
  int image_step = 1;
  int turn = 0;
};

/// Images that meet the same filters, or filters that meet the same images.
struct DotFactors {
  const void* data;
  Index origin;
  Index group_stride;
  Index stride;
  Index out_stride;
  int count;
  Divisor blocks;
};

/// A task is one position of the output, for a block of images and a block of filters.
struct DotArguments {
  /// Lanes run along the first.
  DotAxis axes[dot_axes];
  DotFactors images;
  DotFactors filters;
  void* out;
  Index out_origin;
  Index out_group_stride;
  const void* bias;
  Index bias_stride;
  /// The digits of a task's number, the fastest first. The groups that are not `near` come last.
  Divisor near_groups;
  Divisor positions[3];
  unsigned tasks;
  /// Of the threads that share a task, and of those among them that share a row.
  int thread_bits;
  int lane_bits;
  Epilogue epilogue;
};

}  // namespace faltung::cuda
