// The layout of the tiles that the tensor-core kernels keep in shared memory.
#pragma once

#include "cuda/device/window.hpp"

namespace faltung::cuda {

/// The number of a unit has a digit for channels that come last, its column, row and plane, other
/// channels, and its image.
inline constexpr int unit_digits = 6;

/// The units that a tile's threads take in one round. In each round a thread then has the same
/// place in the box, so its addresses differ by constants.
struct UnitBox {
  int extents[unit_digits] = {};
  int lanes = 1;
  /// 0 if there is no box, and the threads take the units in their order.
  int rounds = 0;
};

/// A part of an image in shared memory, with either its channels or its columns contiguous.
struct SharedTile {
  int images = 1;
  int channels = 1;
  int space[3] = {};
  /// In elements.
  int image_pitch = 0;
  int channel_pitch = 0;
  int pitches[3] = {};
  int size = 0;
  /// Which of the two is contiguous in the image itself.
  int is_channels_last = 0;
  /// A thread moves a unit of this many channels and columns at a time.
  int channel_run = 1;
  int column_run = 1;
  /// Whether each unit lies wholly inside the image or wholly outside it.
  int has_whole_units = 0;
  /// What a thread loads into registers before it waits for any of it.
  int words_in_flight = 32;
  /// Unless this is 0, what is contiguous is cut into chunks of `chunk`, which lie this far apart.
  int chunk_pitch = 0;
  int chunk = 1;
  /// Slots before each axis that are never written.
  int fronts[3] = {};
  /// An axis is dealt out in turn to this many planes, so that slots a stride apart are neighbours.
  int phases[3] = {1, 1, 1};
  int phase_pitches[3] = {};
  /// It is applied as the tile is loaded, and leaves the padding's zeros as they are.
  PrologueKind prologue = {};

  constexpr int offset_of_slot(int axis, unsigned slot) const {
    return static_cast<int>(slot % phases[axis] * phase_pitches[axis] +
                            slot / phases[axis] * pitches[axis]);
  }
  constexpr int in_chunks(unsigned offset) const {
    return static_cast<int>(chunk_pitch == 0 ? offset
                                             : offset / chunk * chunk_pitch + offset % chunk);
  }
  /// Whether the offsets of two units' places add up to that of their sum.
  constexpr bool is_linear() const {
    return phases[0] * phases[1] * phases[2] == 1 &&
           (chunk_pitch == 0 || (channel_pitch == 1 && channel_run % chunk == 0));
  }
  constexpr int units() const {
    return images * (channels / channel_run) * space[0] * space[1] * (space[2] / column_run);
  }
  constexpr int units_along(int digit) const {
    if (digit == (is_channels_last != 0 ? 0 : 4)) return channels / channel_run;
    if (digit == 0 || digit == 4) return 1;
    return digit == 5 ? images : space[3 - digit] / (digit == 1 ? column_run : 1);
  }
  /// It takes all that fits of the fastest digits, but a `share` of the first that does not fit.
  constexpr UnitBox box_with(int threads, int share) const {
    UnitBox box{{}, 1, 1};
    for (int digit = 0; digit < unit_digits; ++digit) {
      int extent = smaller(units_along(digit), threads / box.lanes);
      if (extent < units_along(digit) && box.rounds == 1) {
        extent /= share;
        // Shorter stretches would waste the sectors at their ends.
        if (extent == 0 || extent * box.lanes < 16) return {};
      }
      box.extents[digit] = extent;
      box.lanes *= extent;
      box.rounds *= parts_of(units_along(digit), extent);
    }
    return box;
  }
  /// None if it would leave too many threads idle, or its unrolled rounds would be too long.
  constexpr UnitBox box_for(int threads) const {
    const int accesses = is_channels_last != 0 ? column_run : channel_run;
    const int plain_rounds = parts_of(units(), threads);
    int most_rounds = smaller(plain_rounds * 4 / 3, smaller(48, 128 / accesses));
    UnitBox best;
    if (plain_rounds < 2 || prologue.moves_pixels()) return best;
    for (int share = 1; share <= 4 && most_rounds >= plain_rounds; ++share) {
      const UnitBox box = box_with(threads, share);
      if (box.rounds == 0 || box.rounds > most_rounds) continue;
      best = box;
      most_rounds = box.rounds - 1;
    }
    return best;
  }
  /// The power of two of lanes that take the channels of a pixel in that many tiles, a run each.
  constexpr int lanes_for(int tiles) const {
    int lanes = 1;
    while (lanes * channel_run < tiles * channels) lanes *= 2;
    return lanes;
  }
  constexpr bool transposes() const {
    return (is_channels_last != 0) != (channel_pitch == 1) && channel_run * column_run > 1;
  }
  /// Whether it can be filled without passing through registers.
  constexpr bool copies_directly(int element_bytes) const {
    return element_bytes == 2 && !transposes() && channel_run * column_run > 1;
  }
  /// The units that a thread loads at once, if they pass through registers.
  constexpr int units_in_flight(int element_bytes) const {
    const int length = is_channels_last != 0 ? channel_run : column_run;
    const int words = channel_run * column_run / length * parts_of(length * element_bytes, 4);
    return words < words_in_flight ? smaller(words_in_flight / 4, words_in_flight / words) : 1;
  }
};

/// A block's tile of outputs, and the inputs under it.
struct Stage {
  SharedTile in;
  SharedTile out;
  int warps = 1;
  /// For a gradient: 2 if the next tile loads while this one is summed.
  int buffers = 1;

  constexpr int threads() const { return warps * warp_size; }
  constexpr int size() const { return (in.size + out.size) * buffers; }
};

}  // namespace faltung::cuda
