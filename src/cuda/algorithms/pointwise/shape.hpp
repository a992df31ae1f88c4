// What the pointwise kernel knows when it compiles, and its arguments. It computes d = a b', where
// each index of a matrix may stand for several axes of a tensor.
#pragma once

#include "cuda/device/arguments.hpp"
#include "cuda/device/tma.hpp"
#include "cuda/device/warpgroup.hpp"
#include "cuda/device/window.hpp"

namespace faltung::cuda {

/// One warpgroup loads, and these multiply.
inline constexpr int pointwise_warpgroups = 2;
inline constexpr int pointwise_threads = (1 + pointwise_warpgroups) * warpgroup_threads;
inline constexpr int pointwise_rows = pointwise_warpgroups * warpgroup_rows;
/// A panel is rows of this many bytes. A buffer is that deep, and a piece of d that wide.
inline constexpr int panel_width = mapped_row_bytes;
/// The swizzle of a panel's rows repeats after this many bytes.
inline constexpr int panel_alignment = 8 * panel_width;
inline constexpr int most_gaps = 7;

/// How a matrix moves between global and shared memory.
struct Sheet {
  /// Whether neighbours in memory differ in the first index, and not in the second.
  int is_turned = 0;
  /// The neighbours of one access.
  int run = 1;
  /// 2 if they are every other element. Then a load brings the others too, and a store treats them
  /// as gaps.
  int spread = 1;
  /// The axes of the tensor behind each index.
  int digits[2] = {1, 1};
  /// Whether TMA loads it, and if not, whether the threads' copies use the L1 cache.
  int is_mapped = 0;
  int uses_l1 = 0;
};

struct PointwiseShape {
  static constexpr const char* name = "PointwiseShape";

  Sheet a;
  Sheet b;
  Sheet d;
  int columns = 8;
  int buffers = 2;
  /// Unless 0, b has this many buffers, which hold a block's columns whole and are filled once.
  int kept_buffers = 0;
  /// Whether d is floats in the workspace, one partial for each split of the sum.
  int writes_partials = 0;
  int has_gaps = 0;
  EpilogueKind epilogue_kind;
  /// It applies to a, as that passes through registers.
  PrologueKind prologue = {};
  /// Where a's channels run along the sum, a table holds the scales and shifts of this many.
  int prologue_channels = 0;
  /// Whether the finisher starts anew with each job, since it tells the samples apart.
  int finishes_by_sample = 0;
  /// Whether its arguments are RegionArguments.
  int has_regions = 0;

  /// Then each warpgroup has a table of its own, and fills it for each sample.
  constexpr bool has_table_by_sample() const {
    return prologue_channels != 0 && prologue.is_per_sample != 0;
  }
  /// Whether the rows of a job are all of one sample.
  constexpr bool tiles_by_sample() const {
    return finishes_by_sample != 0 || has_table_by_sample();
  }
  /// In which a buffer is multiplied. Two keep the tensor cores busy, but hold each buffer longer.
  constexpr int parts() const { return buffers >= 6 && columns > 64 && columns <= 128 ? 2 : 1; }
  constexpr int a_bytes() const { return pointwise_rows * panel_width * a.spread; }
  constexpr int b_bytes() const {
    return padded_to(columns, b.is_turned != 0 ? 64 : 8) * panel_width;
  }
  constexpr int all_buffers_bytes() const {
    return buffers * a_bytes() + (kept_buffers != 0 ? kept_buffers : buffers) * b_bytes();
  }
  /// After the buffers, each warpgroup has a piece of d and a float for each column's bias and
  /// scale.
  static constexpr int piece_bytes = warpgroup_rows * panel_width;
  constexpr int terms() const { return 1 + epilogue_kind.has_scale; }
  constexpr int output_bytes() const {
    return pointwise_warpgroups * (piece_bytes + 4 * columns * terms());
  }
  /// Then each has its columns' pivots, or their saved norm, and last comes the prologue's table.
  constexpr int finisher_floats() const {
    return columns * (epilogue_kind.saved_tensors != 0 ? 3 : epilogue_kind.has_moments);
  }
  constexpr int shared_bytes() const {
    return barrier_bytes + panel_alignment + all_buffers_bytes() + output_bytes() +
           pointwise_warpgroups * 4 * finisher_floats() +
           8 * prologue_channels * (has_table_by_sample() ? pointwise_warpgroups : 1);
  }
};

/// From an index to its offset in elements. The fastest digit comes first.
struct Walk {
  int count;
  Divisor bases[3];
  int strides[4];
};

struct MatrixArgument {
  const void* data;
  int origin;
  Walk walks[2];
};

/// A job is one tile of d, and one split of its sum.
struct PointwiseArguments {
  TensorMap a_map;
  TensorMap b_map;
  MatrixArgument a;
  MatrixArgument b;
  MatrixArgument d;
  Divisor column_tiles;
  Divisor row_tiles;
  /// For a shape that tells the samples apart: the pixels and the row tiles of each.
  Divisor sample_pixels;
  Divisor sample_tiles;
  unsigned jobs;
  int split_depth;
  Index partial_stride;
  const void* bias;
  Index bias_stride;
  Coefficients scale;
  float alpha;
  float beta;
  float slope;
  /// The elements from each output to what beta multiplies.
  Index old_offset;
  /// In strided backward-data, no product reaches the elements at these offsets from each output.
  int gap_count;
  int gaps[most_gaps];
  PrologueArguments prologue;
  SavedArguments saved;
  /// A slot for each warpgroup of the blocks that have the channel, or of a sample's row tiles.
  MomentArray moments;
};

/// A Walk without its strides.
struct Counting {
  int count;
  Divisor bases[3];
};

/// A box of outputs and a box of taps that meet no padding together. It is a product of its own.
struct Region {
  unsigned first_job = 0;
  Divisor row_tiles = {};
  int split_depth = 0;
  /// Of a, b and d.
  int origins[3];
  Counting rows;
  Counting sum;
};

inline constexpr int most_regions = 27;

/// Those with the longest sums come first.
struct RegionArguments : PointwiseArguments {
  Region regions[most_regions];
};

}  // namespace faltung::cuda
