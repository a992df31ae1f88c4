// What the banded kernels know when they compile.
#pragma once

#include "cuda/device/window.hpp"

namespace faltung::cuda {

/// A strip is this many outputs along a row, and a product has twice as many strips.
inline constexpr int strip_length = 8;
inline constexpr int product_strips = 16;
inline constexpr int warp_channels = 4;
/// The rows that are on their way from memory, with the one in use.
inline constexpr int banded_stages = 8;

struct BandedShape {
  static constexpr const char* name = "BandedShape";

  Window axes[3];
  int images = 1;
  int channels = 8;
  /// The products along a row, each over 16 inputs.
  int steps = 1;
  /// Whether a stage holds a row of outputs too: dy, or what beta multiplies.
  int loads_outputs = 0;
  EpilogueKind epilogue_kind = {};

  constexpr int threads() const { return channels / warp_channels * warp_size; }
  constexpr int taps() const { return axes[1].taps * axes[2].taps; }
  constexpr int strips() const { return axes[2].tile / strip_length; }
  constexpr int input_strips() const { return strips() + 2 * steps - 1; }

  /// Odd numbers of chunks, so that the pixels of a load meet as many banks as they can.
  constexpr int pixel_bytes() const { return (channels / 8 | 1) * 16; }
  constexpr int strip_bytes() const { return strip_length * pixel_bytes() + 16; }
  constexpr int input_bytes() const { return images * input_strips() * strip_bytes(); }
  constexpr int output_bytes() const { return images * strips() * strip_bytes(); }
  constexpr int stage_bytes() const { return input_bytes() + loads_outputs * output_bytes(); }

  /// After the stages come two rows of outputs, and the weights.
  constexpr int sweep_bytes() const {
    return banded_stages * stage_bytes() + 2 * output_bytes() + 2 * taps() * channels;
  }
  /// The floats of one channel's sums, before their diagonals are added up.
  constexpr int sum_floats() const { return axes[1].taps * steps * 16 * strip_length; }
  /// The totals of each weight and the bias come last.
  constexpr int gradient_totals_offset() const {
    const int sums = 4 * (threads() / warp_size) * sum_floats();
    return sums > banded_stages * stage_bytes() ? sums : banded_stages * stage_bytes();
  }
  constexpr int gradient_bytes() const {
    return gradient_totals_offset() + 4 * (taps() + 1) * channels;
  }
};

}  // namespace faltung::cuda
