// Which part of the product a block works on.
#pragma once

#include "cuda/algorithms/pointwise/panels.cuh"

namespace faltung::cuda {

struct Job {
  template <PointwiseShape Shape>
  static __forceinline__ Job at(const PointwiseArguments& arguments, unsigned number) {
    Job job{};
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

  static __forceinline__ Span span(int tile, int size, int count) {
    return {tile * size, smaller((tile + 1) * size, count)};
  }

  unsigned split;
  /// If the tiles go by sample, the row tile counts within that.
  int sample;
  int row_tile;
  Span columns;
  Span rows;
  Span sum;
};

}  // namespace faltung::cuda
