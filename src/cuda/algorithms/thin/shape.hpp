// What the thin kernels know when they compile. One of a thin layer's images has a few channels,
// and lies in shared memory row by row. The other, the wide one, lies there pixel by pixel.
#pragma once

#include "cuda/device/shared_tile.hpp"

namespace faltung::cuda {

/// One thin channel under one tap.
struct Slot {
  int channel;
  int tap;
  /// From a pixel's first input, in the thin tile.
  int offset;
  /// The others fill a run or a product, and their weights are zeros.
  bool is_real;
};

struct ThinShape {
  static constexpr const char* name = "ThinShape";

  /// The last counts the elements of a folded row.
  Window axes[3];
  Stage stage;
  int channels = 1;
  /// The channels that are folded into the thin image's rows: all if they come last, or else 1.
  int folded = 1;
  /// A warp's sums, in tiles of 16 rows and 8 columns.
  int row_tiles = 1;
  int column_tiles = 1;
  /// Where inputs are thin: the slots of one aligned load, and the idle ones that start each row.
  int run = 1;
  int front = 0;
  /// Where outputs are thin: the outputs that make up a product's columns. Nothing is folded here.
  Window patch[3] = {};
  /// Whether a gradient's thin image is dy, and so its filter is reversed.
  int is_swapped = 0;
  EpilogueKind epilogue_kind = {};

  constexpr int columns() const { return 8 * column_tiles; }
  constexpr int pixels() const {
    return stage.out.images * axes[0].tile * axes[1].tile * axes[2].tile;
  }
  constexpr int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }

  constexpr int row_slots() const { return padded_to(front + axes[2].taps * folded, run); }
  constexpr int slots() const {
    return channels / folded * axes[0].taps * axes[1].taps * row_slots();
  }
  /// The products that sum over all slots.
  constexpr int steps(int element_bytes) const { return parts_of(slots() * element_bytes, 32); }

  constexpr Slot slot(unsigned number) const {
    const auto row = static_cast<int>(number / row_slots());
    const int along = static_cast<int>(number % row_slots()) - front;
    const int rows = axes[0].taps * axes[1].taps;
    const int offset = row / rows * stage.in.channel_pitch +
                       axes[0].position(0, row % rows / axes[1].taps) * stage.in.pitches[0] +
                       axes[1].position(0, row % axes[1].taps) * stage.in.pitches[1] +
                       axes[2].position(0, along / folded) + along % folded;
    return {row / rows + along % folded, row % rows * axes[2].taps + along / folded, offset,
            along >= 0 && along < axes[2].taps * folded && row / rows < channels / folded};
  }

  /// Where a wide pixel's first input lies in the thin tile.
  constexpr int offset_of_pixel(unsigned pixel) const {
    unsigned offset = 0;
    for (int axis = 2; axis >= 0; pixel /= axes[axis--].tile)
      offset += pixel % axes[axis].tile * axes[axis].stride * stage.in.pitches[axis];
    return static_cast<int>(offset + pixel * stage.in.image_pitch);
  }

  constexpr int patch_pixels() const { return patch[0].tile * patch[1].tile * patch[2].tile; }
  constexpr int patches() const { return pixels() / folded / patch_pixels(); }
  /// The wide pixels under a patch.
  constexpr int reach(int axis) const { return patch[axis].inputs() - patch[axis].first_input(); }
  constexpr int reach() const { return reach(0) * reach(1) * reach(2); }
  /// Whether some output of a patch does not meet some input under it.
  constexpr bool has_zero_weights() const {
    bool has = false;
    for (int axis = 0; axis < 3; ++axis)
      has |= reach(axis) * patch[axis].upsample != patch[axis].taps;
    return has;
  }
  /// The packed weights for two chunks of wide channels.
  constexpr int step_bytes() const { return reach() * column_tiles * warp_size * 8; }

  /// A gradient's rows are the slots, and a row of ones for the bias. This many warps share them.
  constexpr int row_warps() const { return parts_of(slots() + 1, 16 * row_tiles); }
  /// The row of floats in which a gradient's block adds up the sums of one column.
  constexpr int sum_pitch() const { return row_warps() * 16 * row_tiles + 4; }
};

}  // namespace faltung::cuda
