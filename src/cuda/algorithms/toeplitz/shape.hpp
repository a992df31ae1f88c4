// What the Toeplitz kernels know when they compile.
#pragma once

#include "cuda/device/shared_tile.hpp"

namespace faltung::cuda {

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
  EpilogueKind epilogue_kind = {};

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

}  // namespace faltung::cuda
