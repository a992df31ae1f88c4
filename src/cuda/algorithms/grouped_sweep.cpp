// The host side of kernels/grouped.cuh.
#include <algorithm>
#include <limits>

#include "cuda/algorithms/grouped.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

class GroupedSweep final : public Grouped {
 public:
  using Grouped::Grouped;

  Naming naming() const override { return {"tile={}x{}x{}x{},groups={}x{},sums={}x{},warps={}"}; }

  std::vector<Knobs> candidates() const override {
    std::vector<Knobs> all;
    for_each_tile([&](Knobs knobs) {
      for (const int rows : {1, 2, 4}) {
        for (const int warps : {4, 7, 8}) {
          knobs[6] = rows;
          knobs[8] = warps;
          all.push_back(knobs);
        }
      }
    });
    return all;
  }

 private:
  std::optional<GroupedDraft> draft_of(const Knobs& knobs) const override {
    std::optional<GroupedDraft> draft = begin_draft(knobs);
    const int warps = knobs[8];
    if (!draft || warps > most_warps) return std::nullopt;
    GroupedShape& shape = draft->shape;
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
    for (int teams = 1; teams <= warps; ++teams) {
      if (warps % teams != 0) continue;
      const Cost cost = ceil_div(shape.pixels(), 16 * shape.row_tiles * teams) *
                        (Cost{30.0 * shape.row_tiles} +
                         ceil_div(shape.bundles * shape.column_blocks(), warps / teams) * job);
      if (cost.instructions >= best.instructions) continue;
      best = cost;
      shape.teams = teams;
    }
    // Each block fetches its weights once.
    best.bytes = 4 * double(packed_words(shape)) / draft->tiling.channels.value / warps;
    draft->effort = {double(draft->tiling.count), block,
                     staging_cost(correlation(), shape.stage) + best,
                     packing_seconds(4 * double(packed_words(shape)), limits())};
    return draft;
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

  ExecutablePtr plan_draft(Gpu& gpu, const GroupedDraft& draft) const override {
    const GroupedShape& shape = draft.shape;
    const DType dtype = correlation().dtype;
    // Without what packing ignores, configs share one kernel for it.
    GroupedShape plain{{}, {}, shape.fan_in, shape.fan_out, shape.merged, 1, 1, shape.column_tiles,
                       1,  {}};
    for (int axis = 0; axis < 3; ++axis) plain.axes[axis].taps = shape.axes[axis].taps;
    return plan_sweep(gpu, correlation(), draft.tiling,
                      {"grouped.cuh", instance_of("grouped", dtype, shape), draft.effort},
                      Packing{instance_of("grouped_filter", dtype, plain), packed_words(shape), 4});
  }
};

}  // namespace

MethodOffer grouped_sweep(const Correlation& correlation, const GpuLimits& limits) {
  return std::make_unique<GroupedSweep>(correlation, limits);
}

}  // namespace faltung::cuda
