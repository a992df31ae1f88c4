// The shape and the arguments of overlap_add.cuh.
#pragma once

#include "cuda/device/arguments.hpp"
#include "cuda/device/window.hpp"

namespace faltung::cuda {

inline constexpr int overlap_threads = 256;

struct OverlapShape {
  static constexpr const char* name = "OverlapShape";

  /// An axis whose taps the product has summed has a plain window.
  Window axes[3];
  /// Whether neighbouring threads take neighbouring channels, and else columns.
  int is_along_channels = 0;
};

struct OverlapAxis {
  Divisor outputs;
  int inputs;
  int pad;
  /// In the sums.
  int input_step;
  int tap_step;
};

/// The sums hold the product of each input pixel with each tap. Their offsets wrap around.
struct OverlapArguments {
  const void* sums;
  Image out;
  const void* bias;
  Index bias_stride;
  Epilogue epilogue;
  unsigned count;
  OverlapAxis axes[3];
  /// Of a group.
  Divisor channels;
  Divisor groups;
  int origin;
  int channel_step;
  int group_step;
  int image_step;
  int splits;
  int split_step;
};

}  // namespace faltung::cuda
