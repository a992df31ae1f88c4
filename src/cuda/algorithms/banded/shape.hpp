// What the banded kernels know when they compile.
#pragma once

#include "cuda/device/warpgroup.hpp"

namespace faltung::cuda {

/// A strip is this many outputs along a row, and a product has twice as many strips.
inline constexpr int strip_length = 8;
inline constexpr int product_strips = 16;
inline constexpr int warp_channels = 4;
inline constexpr int mover_registers = 40;
inline constexpr int most_banded_stages = 8;

struct BandedShape {
  static constexpr const char* name = "BandedShape";

  Window axes[3];
  int images = 1;
  int channels = 8;
  /// The products along a row, each over 16 inputs.
  int steps = 1;
  int stages = 2;
  EpilogueKind epilogue_kind = {};

  /// One warpgroup moves rows, and these warps multiply.
  constexpr int warps() const { return channels / warp_channels; }
  constexpr int warpgroups() const { return parts_of(warps(), 4); }
  constexpr int threads() const { return (1 + warpgroups()) * warpgroup_threads; }
  /// With one of those, two blocks share a multiprocessor.
  constexpr int mean_registers() const { return warpgroups() == 2 ? 168 : 128; }
  constexpr int consumer_registers() const {
    return (mean_registers() + (mean_registers() - mover_registers) / warpgroups()) / 8 * 8;
  }
  constexpr int taps() const { return axes[1].taps * axes[2].taps; }
  constexpr int strips() const { return axes[2].tile / strip_length; }
  constexpr int input_strips() const { return strips() + 2 * steps - 1; }

  /// Odd numbers of chunks, so that the pixels of a load meet as many banks as they can.
  constexpr int pixel_bytes() const { return (channels / 8 | 1) * 16; }
  constexpr int strip_bytes() const { return strip_length * pixel_bytes() + 16; }
  constexpr int input_bytes() const { return images * input_strips() * strip_bytes(); }
  constexpr int output_bytes() const { return images * strips() * strip_bytes(); }
  /// A stage has a row of each. That of outputs holds dy, or else any old ones and then the new.
  constexpr int stage_bytes() const { return input_bytes() + output_bytes(); }

  /// The floats of one channel's sums, before their diagonals are added up. Those take the place of
  /// the stages.
  constexpr int sum_floats() const { return axes[1].taps * steps * 16 * strip_length; }
  /// Then come a flag for each stage, and the weights or the totals of each weight and the bias.
  constexpr int flag_offset() const {
    const int sums = 4 * warps() * sum_floats();
    return barrier_bytes + (sums > stages * stage_bytes() ? sums : stages * stage_bytes());
  }
  constexpr int shared_bytes() const {
    return flag_offset() + 4 * (most_banded_stages + (taps() + 1) * channels);
  }
};

}  // namespace faltung::cuda
