// The host side of gradient.cuh.
#include <algorithm>

#include "cuda/algorithms/grouped/grouped.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

class GroupedGradient final : public Grouped {
 public:
  GroupedGradient(const Problem& problem, const Correlation& correlation, const GpuLimits& limits)
      : Grouped(correlation, limits), problem_(problem) {}

  Naming naming() const override {
    return {"tile={}x{}x{}x{},groups={}x{},sums={}x{},warps={}x{}", ",overlapped"};
  }

  std::vector<GroupedParams> configs() const override {
    const Correlation& c = correlation();
    std::vector<GroupedParams> all;
    for_each_tile([&](GroupedParams params) {
      const int all_rows = ceil_div(ceil_div(params.merged * c.fan_in, 8) * c.taps(), 2);
      const int column_blocks = ceil_div(params.merged * c.fan_out, 8) / params.column_tiles;
      for (const int tiles : {24, 12}) {
        const int row_blocks = ceil_div(all_rows, tiles / params.column_tiles);
        const int jobs = params.bundles * column_blocks * row_blocks;
        params.row_tiles = ceil_div(all_rows, row_blocks);
        params.warps = ceil_div(jobs, ceil_div(jobs, 12));
        for (params.k_slices = 1; params.k_slices == 1 || params.warps * params.k_slices <= 8;
             params.k_slices *= 2) {
          for (const int overlaps : {0, 1}) {
            params.is_overlapped = overlaps;
            all.push_back(params);
          }
        }
      }
    });
    return all;
  }

 private:
  std::optional<GroupedLayout> layout_of(const GroupedParams& params) const override {
    const Correlation& c = correlation();
    std::optional<GroupedLayout> layout = begin_layout(params);
    const int k_slices = params.k_slices;
    const int depth = 32 / c.element_bytes();
    if (!layout || params.warps * k_slices > most_warps || layout->shape.pixels() % depth != 0)
      return std::nullopt;
    GroupedShape& shape = layout->shape;
    shape.row_warps = params.warps;
    shape.stage.warps = shape.row_warps * k_slices;
    shape.stage.buffers = 1 + params.is_overlapped;
    const bool is_direct = shape.stage.in.copies_directly(c.element_bytes());
    if (shape.stage.buffers == 2 && !is_direct) return std::nullopt;

    const double rows = shape.row_tiles;
    const double columns = shape.column_tiles;
    const double sums = 4 * rows * columns;
    const Block block{shape.stage.threads(), int(sums + 6 * columns + rows) + (is_direct ? 44 : 64),
                      shape.stage.size() * c.element_bytes()};
    if (resident_blocks(block, limits()) == 0) return std::nullopt;
    const double loaded = 2 * rows * conflicts_of(shape) + padded_to(shape.column_tiles, 2);
    const Cost step{26 + rows * columns + loaded * (c.element_bytes() == 4 ? 2.5 : 1), 2 * loaded,
                    2 * rows * columns * cycles_per_chunk};
    layout->estimate =
        split({Index{layout->tiling.channels.value} * ceil_div(shape.jobs(), shape.row_warps),
               block,
               layout->tiling.count,
               staging_cost(c, shape.stage) + ceil_div(shape.pixels() / depth, k_slices) * step,
               {150 + 12 * sums, 4 * sums / shape.merged, 0, 256 * sums / shape.merged, 1},
               partial_bytes_of(c) * k_slices,
               k_slices > 1 || scatters_channels(c.filter, partial_bytes_of(c) / 4)},
              limits());
    return layout;
  }

  ExecutablePtr plan_layout(Gpu& gpu, const GroupedLayout& layout) const override {
    const auto& [shape, tiling, estimate] = layout;
    GradientArguments arguments = gradient_arguments(correlation(), tiling, estimate);
    arguments.jobs = divisor_of(ceil_div(shape.jobs(), shape.row_warps));
    arguments.partials.count *= shape.stage.warps / shape.row_warps;
    return plan_gradient(gpu, problem_, arguments,
                         {"algorithms/grouped/gradient.cuh",
                          instance_of("grouped_gradient", correlation().dtype, shape), estimate},
                         {PartialOrder::channels_last});
  }

  const Problem& problem_;
};

}  // namespace

FamilyOffer grouped_gradient(const Problem& problem, const Correlation& correlation,
                             const GpuLimits& limits) {
  return std::make_unique<GroupedGradient>(problem, correlation, limits);
}

}  // namespace faltung::cuda
