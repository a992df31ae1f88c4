// The arguments of the matrix products that gather their factors. They know no pass: rows, columns
// and terms are numbers whose digits lead to places in the tensors.
#pragma once

#include "cuda/device/arguments.hpp"
#include "cuda/device/window.hpp"

namespace faltung::cuda {

/// A warp's part of a tile. Each of its threads has 8 by 8 sums.
inline constexpr int gemm_warp_rows = 64;
inline constexpr int gemm_warp_columns = 32;
/// The terms that pass through shared memory at a time, and those that are added in a row.
inline constexpr int gemm_depth = 8;
inline constexpr int gemm_chain = 128;
inline constexpr int gemm_adding_threads = 128;

/// Offsets count elements and wrap around, so that only those of real elements must fit an int.
struct GemmPlace {
  unsigned image = 0;
  /// For a row in the output, and for a term in the second factor.
  unsigned other = 0;
  /// A row's and a term's add up to a position in the image.
  int space[3] = {};
};

struct GemmDigit {
  Divisor extent;
  GemmPlace step;
};

/// Pixels, or a channel with its taps. The fastest digit comes first.
struct GemmIndex {
  GemmDigit digits[4];
  GemmPlace origin;
  int count;
};

/// Of the columns, and of the groups.
struct GemmStrides {
  unsigned image;
  unsigned second;
  unsigned out;
  unsigned bias;
};

/// out[row][column] is the sum of image[row + term] * second[term][column].
struct GemmArguments {
  const void* image;
  /// The filter, or dy for the filter gradient.
  const void* second;
  const void* bias;
  void* out;
  /// With several splits, their sums go here as [split][group][column][row].
  void* partial_sums;
  GemmIndex rows;
  GemmIndex terms;
  /// Its `image` is where each column starts in the second factor.
  GemmIndex column_places;
  Divisor columns;
  Divisor groups;
  GemmStrides column_strides;
  GemmStrides group_strides;
  int space[3];
  Divisor row_tiles;
  Divisor column_tiles;
  int splits;
  int terms_per_split;
  /// Whether neighbouring threads write neighbouring columns.
  int writes_along_columns;
  /// Unless this is 0, `partial_sums` takes the place of the output, and has this many sums for
  /// each split.
  unsigned bare_sums;
  Epilogue epilogue;
};

struct GemmShape {
  static constexpr const char* name = "GemmShape";

  int rows;
  int columns;
  /// The last axes, which may meet padding.
  int padded_axes;
  /// Whether neighbouring threads load neighbouring terms of that factor.
  int image_along_terms;
  int second_along_terms;

  constexpr int threads() const {
    return rows / gemm_warp_rows * (columns / gemm_warp_columns) * warp_size;
  }

  /// Of a line in shared memory. The extra reals keep lines in different banks.
  static constexpr int pitch_of(int count) { return count + 4; }

  /// Two stages of both factors, and the totals.
  constexpr int reals() const {
    return 2 * gemm_depth * (pitch_of(rows) + pitch_of(columns)) + columns * pitch_of(rows);
  }

  /// The places of the rows, and of two chains of terms.
  constexpr int places() const { return rows + 2 * gemm_chain; }
  static constexpr int place_bytes = 20;
};

}  // namespace faltung::cuda
