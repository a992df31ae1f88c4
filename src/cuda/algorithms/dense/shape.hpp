// What the dense kernels know when they compile.
#pragma once

#include "cuda/device/shared_tile.hpp"
#include "cuda/device/warpgroup.hpp"

namespace faltung::cuda {

/// Four warpgroups fill a multiprocessor, and share its registers unevenly.
inline constexpr int resident_warpgroups = 4;
inline constexpr int mean_registers = 128;
inline constexpr int most_buffers = 4;

struct DenseShape {
  static constexpr const char* name = "DenseShape";

  Window axes[3];
  SharedTile in;
  SharedTile out;
  int buffers = 2;
  /// The warpgroups that multiply. The block's others load.
  int warpgroups = 1;
  /// Of a product. A sweep's columns are slots of the input tile, and a gradient's output channels.
  int columns = 8;
  /// A sweep keeps the weights of this many products in registers. A warpgroup of the gradient has
  /// the sums of this many.
  int products = 1;
  EpilogueKind epilogue_kind;
  /// Whether a gradient's consumers load their operands further ahead. That takes registers and
  /// shared memory's time from the producers, which can spare them if they only start copies.
  int loads_ahead = 0;

  constexpr int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  constexpr int phases() const { return axes[0].upsample * axes[1].upsample * axes[2].upsample; }
  constexpr int pixels() const { return out.images * axes[0].tile * axes[1].tile * axes[2].tile; }
  constexpr int producers() const { return warpgroups == 2 ? 2 : 1; }
  constexpr int threads() const { return (warpgroups + producers()) * warpgroup_threads; }
  constexpr int producer_registers() const {
    if (warpgroups != 3) return 72;
    return loads_ahead != 0 ? 80 : 104;
  }
  constexpr int consumer_registers() const {
    return mean_registers + (mean_registers - producer_registers()) * producers() / warpgroups;
  }
  /// Those that store their outputs together. A norm needs all of a pixel's channels.
  constexpr int storing_warpgroups() const { return epilogue_kind.norm != 0 ? warpgroups : 1; }
  /// A sweep's products for each buffer.
  constexpr int steps() const { return in.channels / (2 * in.chunk) * taps(); }
  /// The steps that a sweep unrolls: whole filters, and whole turns of its registers.
  constexpr int stretch() const {
    int count = taps();
    while (count % products != 0) count += taps();
    return count;
  }

  /// The operands in registers, of a gradient's warpgroup with that many products.
  constexpr int operand_slots(int own_products, int own_columns) const {
    const int least = own_products < 2 ? 2 : own_products;
    const int room = smaller((consumer_registers() - 32 - own_products * own_columns / 2) / 4, 4);
    return loads_ahead != 0 && room > least ? room : least;
  }
  /// A gradient's pixels, in whole products, and one product's more that it loads in vain.
  constexpr int table_size() const { return padded_to(pixels(), 2 * in.chunk) + 2 * in.chunk; }
  /// A gradient's sums leave through shared memory, this many columns at a time.
  constexpr int sum_piece() const { return smaller(columns, 32); }
  constexpr int sum_pitch() const { return padded_to(in.channels * taps(), 16) + 4; }

  /// Where a tap meets the first output of its phase, in the input tile.
  constexpr int offset_of_tap(int tap) const {
    int offset = 0;
    for (int axis = 2; axis >= 0; tap /= axes[axis--].taps) {
      const Window& window = axes[axis];
      const int own = tap % window.taps;
      offset +=
          in.offset_of_slot(axis, window.position(window.phase_of(own), own) / window.upsample);
    }
    return offset;
  }

  /// Phases count along rows first.
  constexpr int phase_of_tap(int tap) const {
    int phase = 0;
    int weight = 1;
    for (int axis = 2; axis >= 0; tap /= axes[axis--].taps) {
      phase += weight * axes[axis].phase_of(tap % axes[axis].taps);
      weight *= axes[axis].upsample;
    }
    return phase;
  }
};

/// The weights of one product under all taps. Its axes are outputs, inputs and taps.
struct FilterTile {
  static constexpr const char* name = "FilterTile";

  Window axes[3];
  int extents[3] = {};
  /// A packed group's channels are multiples of these.
  int in_step = 1;
  int out_step = 1;
  /// In memory, the fastest first.
  int order[3] = {2, 1, 0};
  /// In shared memory.
  int pitches[3] = {};
  int is_reversed = 0;
  /// The weights of one access.
  int run = 1;

  constexpr int count() const { return extents[0] * extents[1] * extents[2]; }
  /// Between a tap's number and its place in memory.
  constexpr int turned(int tap) const { return is_reversed != 0 ? extents[2] - 1 - tap : tap; }
};

}  // namespace faltung::cuda
