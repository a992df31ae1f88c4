// What the matrix product on the tensor cores knows when it compiles.
#pragma once

#include "cuda/algorithms/implicit_gemm/arguments.hpp"

namespace faltung::cuda {

/// The chunks of terms that pass through shared memory at a time.
inline constexpr int mma_chunks = 4;
/// The terms whose places are listed at a time.
inline constexpr int mma_listed_terms = 128;

/// How one factor is loaded. Its lines are the product's rows or columns.
struct MmaFactor {
  int lines;
  /// Whether neighbours in memory are neighbouring terms, and else lines.
  int is_along_terms;
  /// Whether those come in aligned chunks. Else the lanes of a load take neighbours, and a thread
  /// fills its chunk in the other direction.
  int has_runs;

  /// Whether a chunk in shared memory runs along the lines.
  constexpr bool is_turned() const { return is_along_terms != has_runs; }
  /// In elements. The extra ones keep neighbouring rows in different banks.
  constexpr int pitch(int chunk) const {
    return is_turned() ? lines + 8 : (mma_chunks + 1) * chunk;
  }
  constexpr int bytes(int chunk) const {
    return (is_turned() ? mma_chunks * chunk : lines) * pitch(chunk) * 16 / chunk;
  }
};

struct MmaShape {
  static constexpr const char* name = "MmaShape";

  MmaFactor image;
  MmaFactor second;
  /// The last axes, which may meet padding.
  int padded_axes;
  /// The warps' parts of a tile.
  int warp_rows;
  int warp_columns;

  constexpr int threads() const {
    return image.lines / warp_rows * (second.lines / warp_columns) * warp_size;
  }

  /// Each field of a place has a list. The terms' lists hold two turns.
  constexpr int list_ints() const {
    return (2 + padded_axes) * (image.lines + 2 * mma_listed_terms) + second.lines;
  }

  /// After the lists come two stages of both factors, whose memory the sums take in the end.
  constexpr int shared_bytes(int chunk) const {
    const int stages = 2 * (image.bytes(chunk) + second.bytes(chunk));
    const int sums = 4 * (image.lines + 4) * (second.lines + 8);
    return 4 * list_ints() + (stages > sums ? stages : sums);
  }
};

}  // namespace faltung::cuda
