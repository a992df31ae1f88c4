// The host side of filter.cuh.
#include <algorithm>
#include <cstdlib>

#include "cuda/algorithms/dense/dense.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr int tap_axis = 2;

// The stride from each tap to the next, or 0 if they differ.
Index tap_stride_of(const Correlation& c) {
  Index stride = 0;
  Index taps = 1;
  for (int axis = 2; axis >= 0; taps *= c.axes[axis--].taps) {
    if (c.axes[axis].taps == 1) continue;
    if (taps == 1) stride = c.filter.strides.space[axis];
    if (c.filter.strides.space[axis] != stride * taps) return 0;
  }
  return stride;
}

// The weights that one aligned access can move, wholly inside the filter or outside it.
int widest_filter_run(const Correlation& c, const FilterTile& tile,
                      const std::array<Index, 3>& strides) {
  const int taps = c.taps();
  const bool has_taps_first = tile.order[0] == tap_axis;
  const int along = tile.order[has_taps_first ? 1 : 0];
  const bool is_contiguous =
      has_taps_first ? (taps == 1 || strides[tap_axis] == 1) && strides.at(along) == taps
                     : strides.at(along) == 1 && strides[tap_axis] != 0;
  if (!is_contiguous) return 1;
  int run = std::min(c.filter_alignment, 16) / c.element_bytes();
  // NOLINTNEXTLINE(bugprone-implicit-widening-of-multiplication-result): one factor is 0 or 1.
  const Index origin = c.filter.origin - tile.is_reversed * (taps - 1) * strides[tap_axis];
  for (const Index count : {Index{along == 0 ? c.fan_out : c.fan_in}, strides.at(1 - along), origin,
                            c.filter.group_stride, has_taps_first ? 0 : strides[tap_axis]}) {
    run = run_dividing(count, run);
  }
  return run;
}

}  // namespace

Packing dense_packing(const Correlation& c, const DenseShape& shape, Index threads) {
  FilterTile tile{{},
                  {warpgroup_rows, 2 * shape.in.chunk, c.taps()},
                  shape.in.channels,
                  shape.warpgroups * warpgroup_rows};
  for (int axis = 0; axis < 3; ++axis) tile.axes[axis].taps = c.axes[axis].taps;
  const Index tap_stride = tap_stride_of(c);
  tile.is_reversed = tap_stride < 0 ? 1 : 0;
  const std::array strides{c.filter.strides.outer, c.filter.strides.channel, std::abs(tap_stride)};
  std::ranges::stable_sort(tile.order, {}, [&](int axis) { return std::abs(strides.at(axis)); });
  tile.run = widest_filter_run(c, tile, strides);

  const auto [fast, middle, slow] = tile.order;
  tile.pitches[fast] = 1;
  tile.pitches[middle] = tile.extents[fast];
  // An odd number of chunks spreads the lanes over the banks.
  tile.pitches[slow] =
      (ceil_div(tile.extents[fast] * tile.extents[middle], shape.in.chunk) | 1) * shape.in.chunk;
  return {instance_of("dense_filter", c.dtype, tile), threads, 16 * c.taps(),
          "algorithms/dense/filter.cuh",
          tile.pitches[slow] * tile.extents[slow] * c.element_bytes()};
}

}  // namespace faltung::cuda
