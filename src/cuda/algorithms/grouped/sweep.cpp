// The host side of sweep.cuh.
#include <algorithm>
#include <limits>

#include "cuda/algorithms/grouped/grouped.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

class GroupedSweep final : public Grouped {
 public:
  using Grouped::Grouped;

  Naming naming() const override { return {"tile={}x{}x{}x{},groups={}x{},sums={}x{},warps={}"}; }

  std::vector<GroupedParams> configs() const override {
    std::vector<GroupedParams> all;
    for_each_tile([&](GroupedParams params) {
      for (const int rows : {1, 2, 4}) {
        for (const int warps : {4, 7, 8}) {
          params.row_tiles = rows;
          params.warps = warps;
          all.push_back(params);
        }
      }
    });
    return all;
  }

 private:
  std::optional<GroupedLayout> layout_of(const GroupedParams& params) const override {
    std::optional<GroupedLayout> layout = begin_layout(params);
    const int warps = params.warps;
    if (!layout || warps > most_warps) return std::nullopt;
    GroupedShape& shape = layout->shape;
    shape.stage.warps = warps;
    const int bytes = correlation().element_bytes();
    const int weights = shape.taps_at_once(bytes) * shape.words_per_tap(bytes);
    const Block block{
        shape.stage.threads(),
        std::max(64, 36 + shape.row_tiles * (4 * shape.column_tiles + 5) + std::min(weights, 64)),
        shape.stage.size() * bytes};
    if (resident_blocks(block, limits()) == 0 || packed_words(shape) >= most_position)
      return std::nullopt;

    const Cost job = job_cost(shape);
    Cost best{std::numeric_limits<double>::infinity()};
    for (int row_warps = 1; row_warps <= warps; ++row_warps) {
      if (warps % row_warps != 0) continue;
      const Cost cost = ceil_div(shape.pixels(), 16 * shape.row_tiles * row_warps) *
                        (Cost{30.0 * shape.row_tiles} +
                         ceil_div(shape.bundles * shape.column_blocks(), warps / row_warps) * job);
      if (cost.instructions >= best.instructions) continue;
      best = cost;
      shape.row_warps = row_warps;
    }
    // Each block fetches its weights once.
    best.bytes = 4 * double(packed_words(shape)) / layout->tiling.channels.value / warps;
    layout->estimate = {double(layout->tiling.count), block,
                        staging_cost(correlation(), shape.stage) + best,
                        packing_seconds(4 * double(packed_words(shape)), limits())};
    return layout;
  }

  Cost job_cost(const GroupedShape& shape) const {
    const double chunks = shape.ins() * correlation().element_bytes() / 16.0;
    const double pairs = shape.chunk_pairs(correlation().element_bytes());
    const double rows = shape.row_tiles;
    const double columns = shape.column_tiles;
    const Cost tap{pairs * (rows + columns + rows * columns),
                   2 * (chunks * rows * conflicts_of(shape) + pairs * columns),
                   chunks * rows * columns * cycles_per_chunk, 0, pairs * columns / 50};
    return shape.taps() * tap + Cost{20} +
           shape.phases() * Cost{columns * (10 + 12 * rows), 2 * rows * columns};
  }

  Index packed_words(const GroupedShape& shape) const {
    return Index{ceil_div(correlation().groups, shape.merged)} * shape.taps() *
           shape.chunk_pairs(correlation().element_bytes()) * shape.outs() * 8;
  }

  ExecutablePtr plan_layout(Gpu& gpu, const GroupedLayout& layout) const override {
    const GroupedShape& shape = layout.shape;
    const DType dtype = correlation().dtype;
    // Without what packing ignores, configs share one kernel for it.
    GroupedShape plain{{}, {}, shape.fan_in, shape.fan_out, shape.merged, 1, 1, shape.column_tiles,
                       1,  {}};
    for (int axis = 0; axis < 3; ++axis) plain.axes[axis].taps = shape.axes[axis].taps;
    return plan_sweep(gpu, correlation(), layout.tiling,
                      with_moments_by_tile({"algorithms/grouped/sweep.cuh",
                                            instance_of("grouped", dtype, shape), layout.estimate},
                                           layout.tiling, shape.stage.warps),
                      Packing{instance_of("grouped_filter", dtype, plain), packed_words(shape), 4});
  }
};

}  // namespace

FamilyOffer grouped_sweep(const Correlation& correlation, const GpuLimits& limits) {
  return std::make_unique<GroupedSweep>(correlation, limits);
}

}  // namespace faltung::cuda
