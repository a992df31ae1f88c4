// What the matrix products that gather their factors share: from a number to its place, and from a
// tile of sums to memory.
#pragma once

#include "cuda/algorithms/implicit_gemm/arguments.hpp"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/place.cuh"

namespace faltung::cuda {

__forceinline__ GemmPlace place_at(const GemmIndex& index, unsigned number) {
  GemmPlace place = index.origin;
#pragma unroll
  for (const GemmDigit& digit : index.digits) {
    const int value = take(number, digit.extent);
    place.image += value * digit.step.image;
    place.other += value * digit.step.other;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) place.space[axis] += value * digit.step.space[axis];
  }
  return place;
}

template <class Element, class Real>
__forceinline__ void finish_product(const GemmArguments& arguments, int group, unsigned row_offset,
                                    int column, Real sum) {
  const auto* bias = static_cast<const Element*>(arguments.bias);
  if (bias != nullptr)
    bias += int(group * arguments.group_strides.bias + column * arguments.column_strides.bias);
  const unsigned offset =
      row_offset + group * arguments.group_strides.out + column * arguments.column_strides.out;
  finish(arguments.epilogue, sum, bias, static_cast<Element*>(arguments.out)[int(offset)]);
}

/// A block's part of a product.
template <int Rows, int Columns>
struct GemmTile {
  __forceinline__ explicit GemmTile(const GemmArguments& arguments) {
    unsigned rest = blockIdx.x;
    first_column = take(rest, arguments.column_tiles) * Columns;
    first_row = take(rest, arguments.row_tiles) * Rows;
    group = take(rest, arguments.groups);
    split = static_cast<int>(rest);
    first_term = split * arguments.terms_per_split;
    terms = smaller(arguments.terms_per_split, arguments.terms.count - first_term);
  }

  /// `sum_at(row, column)` gives each sum, and `offsets` has the rows' places in the output.
  template <class Element, int Threads, class SumAt>
  __forceinline__ void write(const GemmArguments& arguments, const unsigned* offsets,
                             const SumAt& sum_at) const {
    auto* const sums = static_cast<ComputeType<Element>*>(arguments.partial_sums);
    if (arguments.bare_sums != 0) {
      const unsigned first = split * arguments.bare_sums + group * arguments.group_strides.out;
      for_each_sum<Threads>(arguments, [&](int row, int column) {
        sums[first + offsets[row] + (first_column + column) * arguments.column_strides.out] =
            sum_at(row, column);
      });
    } else if (arguments.splits > 1) {
      const Index first = (Index{split} * arguments.groups.value + group) * arguments.columns.value;
      for_each_sum<Threads>(arguments, [&](int row, int column) {
        sums[(first + first_column + column) * arguments.rows.count + first_row + row] =
            sum_at(row, column);
      });
    } else {
      for_each_sum<Threads>(arguments, [&](int row, int column) {
        finish_product<Element>(arguments, group, offsets[row], first_column + column,
                                sum_at(row, column));
      });
    }
  }

  int first_row;
  int first_column;
  int group;
  int split;
  int first_term;
  int terms;

 private:
  template <int Threads, class Use>
  __forceinline__ void for_each_sum(const GemmArguments& arguments, const Use& use) const {
    const int rows = smaller(Rows, arguments.rows.count - first_row);
    const int columns = smaller(Columns, static_cast<int>(arguments.columns.value) - first_column);
    const auto walk = [&]<int Length>(int along, int across, const auto& visit) {
      constexpr int width = smaller(Length, Threads);
#pragma unroll 1
      for (int near = static_cast<int>(threadIdx.x % width); near < along; near += width) {
#pragma unroll 4
        for (int far = static_cast<int>(threadIdx.x / width); far < across; far += Threads / width)
          visit(near, far);
      }
    };
    if (arguments.writes_along_columns != 0) {
      walk.template operator()<Columns>(columns, rows,
                                        [&](int column, int row) { use(row, column); });
    } else {
      walk.template operator()<Rows>(rows, columns, use);
    }
  }
};

}  // namespace faltung::cuda
