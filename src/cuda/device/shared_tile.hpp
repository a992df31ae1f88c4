// The layout of the tiles that the tensor-core kernels keep in shared memory.
#pragma once

#include "cuda/device/window.hpp"

namespace faltung::cuda {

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
  constexpr int units() const {
    return images * (channels / channel_run) * space[0] * space[1] * (space[2] / column_run);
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
