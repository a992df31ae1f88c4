// What the grouped kernels know when they compile.
#pragma once

#include "cuda/device/shared_tile.hpp"

namespace faltung::cuda {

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
  int row_warps = 1;
  EpilogueKind epilogue_kind;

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
