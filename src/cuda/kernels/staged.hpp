// What the tensor-core kernels know when they compile. Each works on boxes in shared memory.
#pragma once

#include "cuda/kernels/window.hpp"

namespace faltung::cuda {

/// A part of an image in shared memory, with either its channels or its columns contiguous.
struct Box {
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
  Box in;
  Box out;
  int warps = 1;
  /// For a gradient: 2 if the next tile loads while this one is summed.
  int buffers = 1;

  constexpr int threads() const { return warps * warp_size; }
  constexpr int size() const { return (in.size + out.size) * buffers; }
};

/// The rows of a product are strips: runs of `strip` outputs along a row of the image.
struct ToeplitzShape {
  static constexpr const char* name = "ToeplitzShape";

  Window axes[3];
  Stage stage;
  int strip = 8;
  /// A sweep walks along a row of the filter in `steps` of `chunks`. A warp of the gradient has
  /// sums for `rows` rows of the filter and axes[2].block taps, in `chunks` of 8 columns.
  int chunks = 1;
  int steps = 1;
  int rows = 1;
  Ending ending = {};

  constexpr int filter_rows() const { return axes[0].taps * axes[1].taps; }
  constexpr int strips() const {
    return stage.out.images * axes[0].tile * axes[1].tile * (axes[2].tile / strip);
  }
  /// The zeros before a row of the filter, for the last of a product's 8 outputs.
  constexpr int front() const { return 7 * axes[2].stride; }
  constexpr int row_words(int element_bytes) const {
    return front() + steps * chunks * 16 / element_bytes;
  }
  constexpr int row_blocks() const { return parts_of(filter_rows(), rows); }
  constexpr int tap_blocks() const { return parts_of(axes[2].taps, axes[2].block); }
  constexpr int jobs() const { return stage.out.channels * row_blocks() * tap_blocks(); }
  /// The row of floats in which a warp of the gradient lays out its sums.
  constexpr int diagonal_pitch() const { return (chunks - axes[2].stride) * 8 + 1; }
};

/// Groups narrower than a product are merged into bundles, with zeros between their filters.
struct GroupedShape {
  static constexpr const char* name = "GroupedShape";

  Window axes[3];
  Stage stage;
  int fan_in = 1;
  int fan_out = 1;
  int merged = 1;
  int bundles = 1;
  /// A warp's sums, in tiles of 16 rows and 8 output channels. A sweep's rows are pixels, and a
  /// gradient's are input channels and taps.
  int row_tiles = 1;
  int column_tiles = 1;
  /// A sweep's warps that take different pixels, or a gradient's that take different sums.
  int teams = 1;
  Ending ending;

  constexpr int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  /// A bundle's channels, padded to whole tiles.
  constexpr int ins() const { return padded_to(merged * fan_in, 8); }
  constexpr int outs() const { return padded_to(merged * fan_out, 8); }
  constexpr int column_blocks() const { return outs() / 8 / column_tiles; }
  constexpr int phases() const { return axes[0].upsample * axes[1].upsample * axes[2].upsample; }
  /// Of one phase.
  constexpr int pixels() const {
    return stage.out.images * axes[0].tile * axes[1].tile * axes[2].tile / phases();
  }
  /// A packed filter is [bundle][column block][tap][pair of chunks][column tile][lane][chunk].
  constexpr int chunk_pairs(int element_bytes) const { return parts_of(ins() * element_bytes, 32); }
  constexpr int words_per_tap(int element_bytes) const {
    return ins() * element_bytes / 16 * column_tiles;
  }
  /// The taps that a sweep unrolls. The compiler loads all their weights first, into registers.
  constexpr int taps_at_once(int element_bytes) const {
    const int most = parts_of(40, words_per_tap(element_bytes));
    return taps() <= most ? taps() : smaller(most, axes[2].taps);
  }
  /// A gradient's rows, in eights, and the blocks of them that its warps take.
  constexpr int eights() const { return ins() / 8 * taps(); }
  constexpr int row_blocks() const { return parts_of(eights(), 2 * row_tiles); }
  constexpr int jobs() const { return bundles * column_blocks() * row_blocks(); }
};

}  // namespace faltung::cuda
