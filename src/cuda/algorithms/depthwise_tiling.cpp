#include "cuda/algorithms/depthwise_tiling.hpp"

#include <algorithm>
#include <limits>
#include <map>

#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr Index registers_per_multiprocessor = 65536;
// Past these the unrolled code is slow to compile and outgrows the instruction cache.
constexpr Index most_block_span = 32;
constexpr Index most_unrolled_products = 3200;
constexpr Index most_unrolled_inputs = 200;

Index inputs_under(const DepthwiseAxis& axis, const AxisTiling& tiling) {
  return ((tiling.tile - 1) * axis.stride + (tiling.block - 1) * axis.dilation) / axis.upsample + 1;
}

// Blocks divide the filter exactly: taps added as zeros would turn an infinite input into NaN.
std::vector<AxisTiling> tilings_of(const DepthwiseAxis& axis, std::initializer_list<Index> tiles) {
  Index widest = 1;
  for (Index block = 2; block <= axis.taps && (block - 1) * axis.dilation < most_block_span;
       ++block) {
    const bool keeps_phase = block == axis.taps || block * axis.dilation % axis.upsample == 0;
    if (axis.taps % block == 0 && keeps_phase) widest = block;
  }
  std::vector<AxisTiling> tilings{{1, 1}};
  const bool blocks_keep_phase = widest == axis.taps || widest * axis.dilation % axis.upsample == 0;
  for (const Index tile : tiles) {
    if (tile % axis.upsample == 0 && blocks_keep_phase && tile * widest > 1 &&
        tile < 2 * axis.out + 2) {
      tilings.push_back({tile, widest});
    }
  }
  return tilings;
}

Index estimate_registers(const DepthwiseShape& shape, const DepthwiseTiling& tiling) {
  const auto& [depth, height, width] = tiling.axes;
  // A row of weights stays in registers from the first output row that needs it to the last.
  const Index weights = std::min(height.block, height.tile * shape.axes[1].stride) *
                        (height.tile > 1 ? width.block : std::min(width.block, width.tile + 4));
  const Index inputs = std::min<Index>(inputs_under(shape.axes[2], width), 8);
  const Index words = shape.element_bytes == 8 ? 2 : 1;
  return 32 + (height.tile * width.tile + weights + inputs) * tiling.vector * words;
}

// In issue slots of one multiprocessor. Infinite for a tiling that is out of bounds.
double estimate_cost(const DepthwiseShape& shape, const DepthwiseTiling& tiling,
                     int multiprocessors) {
  const auto& [depth, height, width] = tiling.axes;
  const auto& [d, h, w] = shape.axes;
  const Index inputs = inputs_under(h, height) * inputs_under(w, width);
  const Index outputs = height.tile * width.tile;
  const Index weights = height.block * width.block;
  const Index products = ceil_div(outputs * weights, h.upsample * w.upsample) * tiling.vector;
  const Index threads = count_threads(shape, tiling);
  if (tiling.resident_blocks < 2 || products > most_unrolled_products ||
      inputs > most_unrolled_inputs || threads > std::numeric_limits<int>::max()) {
    return std::numeric_limits<double>::infinity();
  }
  // An access takes an address, a bounds test and a conversion, or else the time of its bytes in
  // L1.
  const auto access = [&](Index bytes) {
    const Index conversions = bytes == 2 ? tiling.vector : 0;
    return std::max(4 + conversions, bytes * tiling.vector);
  };
  const Index per_block = 30 + products + inputs * access(shape.element_bytes) +
                          weights * std::max<Index>(shape.element_bytes, 4) * tiling.vector / 2;
  const Index blocks = d.taps * (h.taps / height.block) * (w.taps / width.block);
  const Index per_thread = 120 + blocks * per_block + outputs * (access(shape.element_bytes) + 2);
  // Few warps cannot hide the latency of their loads, whether for want of work or of registers.
  const double warps = static_cast<double>(threads) / 32 / multiprocessors;
  const double resident = std::min(warps, double(tiling.resident_blocks) * depthwise_threads / 32);
  return static_cast<double>(per_thread) * (warps + resident / 2) * (1 + 6 / resident);
}

Index widest_vector(const Problem& problem, const Geometry& g) {
  const auto element_bytes = static_cast<Index>(size_of(problem.dtype()));
  const auto fits = [&](Index vector, const TensorDesc& desc, const Strides& strides) {
    return desc.alignment % (vector * element_bytes) == 0 && strides.outer % vector == 0 &&
           std::ranges::all_of(strides.space, [&](Index stride) { return stride % vector == 0; });
  };
  Index vector = 4;
  while (vector > 1 && (g.groups % vector != 0 || !fits(vector, problem.x(), g.x) ||
                        !fits(vector, problem.y(), g.y))) {
    vector /= 2;
  }
  return vector;
}

}  // namespace

DepthwiseShape depthwise_shape_of(const Problem& problem) {
  const Geometry g = geometry_of(problem);
  DepthwiseShape shape{g.batch,
                       g.groups,
                       {},
                       widest_vector(problem, g),
                       static_cast<Index>(size_of(problem.dtype()))};
  for (int axis = 0; axis < 3; ++axis) {
    const SpatialAxis& a = g.axes[axis];
    shape.axes[axis] =
        problem.pass() == Pass::forward
            ? DepthwiseAxis{a.in, a.out, a.taps, a.stride, 1, a.dilation, a.pad}
            : DepthwiseAxis{
                  a.out, a.in, a.taps, 1, a.stride, a.dilation, (a.taps - 1) * a.dilation - a.pad};
  }
  return shape;
}

Index first_output(const DepthwiseAxis& axis, const AxisTiling& tiling) {
  return tiling.tile == 1 ? 0 : axis.pad - round_up(axis.pad, axis.upsample);
}

Index count_tiles(const DepthwiseAxis& axis, const AxisTiling& tiling) {
  return ceil_div(axis.out - first_output(axis, tiling), tiling.tile);
}

Index count_threads(const DepthwiseShape& shape, const DepthwiseTiling& tiling) {
  Index threads = shape.batch * shape.channels / tiling.vector;
  for (int axis = 0; axis < 3; ++axis) threads *= count_tiles(shape.axes[axis], tiling.axes[axis]);
  return threads;
}

std::vector<DepthwiseTiling> rank_tilings(const DepthwiseShape& shape, int multiprocessors) {
  std::multimap<double, DepthwiseTiling> by_cost;
  for (Index vector = shape.widest_vector; vector >= 1; vector /= 2) {
    for (const AxisTiling& height : tilings_of(shape.axes[1], {1, 2, 3, 4, 7, 8})) {
      for (const AxisTiling& width : tilings_of(shape.axes[2], {1, 2, 3, 4, 7, 8, 16})) {
        DepthwiseTiling tiling{vector, {AxisTiling{}, height, width}, 0};
        tiling.resident_blocks =
            std::min<Index>(8, registers_per_multiprocessor / depthwise_threads /
                                   estimate_registers(shape, tiling));
        const double cost = estimate_cost(shape, tiling, multiprocessors);
        if (cost < std::numeric_limits<double>::infinity()) by_cost.emplace(cost, tiling);
      }
    }
  }
  std::vector<DepthwiseTiling> best;
  best.reserve(by_cost.size());
  for (const auto& [cost, tiling] : by_cost) best.push_back(tiling);
  return best;
}

}  // namespace faltung::cuda
