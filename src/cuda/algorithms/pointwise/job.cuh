// Which part of the product a block works on.
#pragma once

#include "cuda/algorithms/pointwise/panels.cuh"

namespace faltung::cuda {

struct Job {
  __forceinline__ Job(const PointwiseArguments& arguments, unsigned number, int width)
      : split(number),
        columns(span(take(split, arguments.column_tiles), width, arguments.b.walks[0])),
        rows(span(take(split, arguments.row_tiles), pointwise_rows, arguments.a.walks[0])),
        sum(span(static_cast<int>(split), arguments.split_depth, arguments.a.walks[1])) {}

  static __forceinline__ Span span(int tile, int size, const Walk& walk) {
    return {tile * size, smaller((tile + 1) * size, walk.count)};
  }

  unsigned split;
  Span columns;
  Span rows;
  Span sum;
};

}  // namespace faltung::cuda
