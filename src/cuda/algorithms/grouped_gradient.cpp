// The host side of kernels/grouped_gradient.cuh.
#include <algorithm>

#include "cuda/algorithms/grouped.hpp"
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

  std::vector<Knobs> candidates() const override {
    const Correlation& c = correlation();
    std::vector<Knobs> all;
    for_each_tile([&](Knobs knobs) {
      const int all_rows = ceil_div(ceil_div(knobs[4] * c.fan_in, 8) * c.taps(), 2);
      const int column_blocks = ceil_div(knobs[4] * c.fan_out, 8) / knobs[7];
      for (const int tiles : {24, 12}) {
        const int row_blocks = ceil_div(all_rows, tiles / knobs[7]);
        const int jobs = knobs[5] * column_blocks * row_blocks;
        knobs[6] = ceil_div(all_rows, row_blocks);
        knobs[8] = ceil_div(jobs, ceil_div(jobs, 12));
        for (knobs[9] = 1; knobs[9] == 1 || knobs[8] * knobs[9] <= 8; knobs[9] *= 2) {
          for (const int overlaps : {0, 1}) {
            knobs[10] = overlaps;
            all.push_back(knobs);
          }
        }
      }
    });
    return all;
  }

 private:
  std::optional<GroupedDraft> draft_of(const Knobs& knobs) const override {
    const Correlation& c = correlation();
    std::optional<GroupedDraft> draft = begin_draft(knobs);
    const int crews = knobs[9];
    const int depth = 32 / c.element_bytes();
    if (!draft || knobs[8] * crews > most_warps || draft->shape.pixels() % depth != 0)
      return std::nullopt;
    GroupedShape& shape = draft->shape;
    shape.teams = knobs[8];
    shape.stage.warps = shape.teams * crews;
    shape.stage.buffers = 1 + knobs[10];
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
    draft->effort =
        split({Index{draft->tiling.channels.value} * ceil_div(shape.jobs(), shape.teams),
               block,
               draft->tiling.count,
               staging_cost(c, shape.stage) + ceil_div(shape.pixels() / depth, crews) * step,
               {150 + 12 * sums, 4 * sums / shape.merged, 0, 256 * sums / shape.merged, 1},
               share_bytes_of(c) * crews,
               crews > 1 || scatters_channels(c.filter, share_bytes_of(c) / 4)},
              limits());
    return draft;
  }

  ExecutablePtr plan_draft(Gpu& gpu, const GroupedDraft& draft) const override {
    const auto& [shape, tiling, effort] = draft;
    GradientArguments arguments = gradient_arguments(correlation(), tiling, effort);
    arguments.jobs = divisor_of(ceil_div(shape.jobs(), shape.teams));
    arguments.shares.count *= shape.stage.warps / shape.teams;
    return plan_gradient(gpu, problem_, arguments,
                         {"grouped_gradient.cuh",
                          instance_of("grouped_gradient", correlation().dtype, shape), effort},
                         {ShareOrder::channels_last});
  }

  const Problem& problem_;
};

}  // namespace

MethodOffer grouped_gradient(const Problem& problem, const Correlation& correlation,
                             const GpuLimits& limits) {
  return std::make_unique<GroupedGradient>(problem, correlation, limits);
}

}  // namespace faltung::cuda
