// Which part of the product a block works on.
#pragma once

#include "cuda/algorithms/pointwise/panels.cuh"

namespace faltung::cuda {

struct Job {
  template <PointwiseShape Shape>
  static __forceinline__ Job at(const PointwiseArguments& arguments, unsigned number) {
    Job job{};
    if constexpr (Shape.has_regions != 0) {
      const Region* regions = static_cast<const RegionArguments&>(arguments).regions;
#pragma unroll 1
      while (job.region + 1 < most_regions && regions[job.region + 1].first_job <= number)
        ++job.region;
      const Region& own = regions[job.region];
      number -= own.first_job;
      job.columns =
          span(take(number, arguments.column_tiles), Shape.columns, arguments.b.walks[0].count);
      job.rows = span(take(number, own.row_tiles), pointwise_rows, own.rows.count);
      job.split = number;
      job.sum = span(static_cast<int>(number), own.split_depth, own.sum.count);
      return job;
    }
    job.columns =
        span(take(number, arguments.column_tiles), Shape.columns, arguments.b.walks[0].count);
    job.row_tile = take(number, arguments.row_tiles);
    job.rows = span(job.row_tile, pointwise_rows, arguments.a.walks[0].count);
    job.split = number;
    job.sum = span(static_cast<int>(number), arguments.split_depth, arguments.a.walks[1].count);
    if constexpr (Shape.tiles_by_sample()) {
      const auto pixels = static_cast<int>(arguments.sample_pixels.value);
      auto sample = static_cast<unsigned>(job.row_tile);
      job.row_tile = take(sample, arguments.sample_tiles);
      job.sample = static_cast<int>(sample);
      const Span rows = span(job.row_tile, pointwise_rows, pixels);
      job.rows = {job.sample * pixels + rows.first, job.sample * pixels + rows.end};
    }
    return job;
  }

  /// The number of this block's next job. Those of regions get shorter, so the blocks take them
  /// forwards and backwards in turn.
  template <PointwiseShape Shape>
  static __forceinline__ unsigned after(unsigned number) {
    if constexpr (Shape.has_regions == 0) return number + gridDim.x;
    return (number / gridDim.x + 1) * 2 * gridDim.x - 1 - number;
  }

  /// `Which` is 0 for a, 1 for b and 2 for d.
  template <PointwiseShape Shape, int Which>
  __forceinline__ MatrixArgument matrix(const PointwiseArguments& arguments) const {
    MatrixArgument own = Which == 0 ? arguments.a : Which == 1 ? arguments.b : arguments.d;
    if constexpr (Shape.has_regions != 0) {
      const Region& of = static_cast<const RegionArguments&>(arguments).regions[region];
      own.origin = of.origins[Which];
#pragma unroll
      for (int digit = 0; digit < 3; ++digit) {
        if (Which != 1) own.walks[0].bases[digit] = of.rows.bases[digit];
        if (Which != 2) own.walks[1].bases[digit] = of.sum.bases[digit];
      }
    }
    return own;
  }

  static __forceinline__ Span span(int tile, int size, int count) {
    return {tile * size, smaller((tile + 1) * size, count)};
  }

  int region;
  unsigned split;
  /// If the tiles go by sample, the row tile counts within that.
  int sample;
  int row_tile;
  Span columns;
  Span rows;
  Span sum;
};

}  // namespace faltung::cuda
