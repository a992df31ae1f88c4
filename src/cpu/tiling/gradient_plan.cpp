#include "cpu/tiling/gradient_plan.hpp"

namespace faltung::cpu {

GradientPlan::GradientPlan(Correlation correlation, const Toolkit& tools, const Blocking& blocks,
                           Index pieces, int threads)
    : correlation(std::move(correlation)),
      tools(tools),
      team{threads},
      blocks_(blocks),
      pieces_(pieces),
      slices_(std::min(pieces, ceil_div(blocks.size[x_axis], blocks.block[x_axis]))) {
  blocks_.size[x_axis] = blocks_.block[x_axis] = 1;
  const double elements = tile_elements(filter_window(0).count, filter_arrangement(tools.lanes));
  finishing_room_ = team.own.reserve(elements, tools.real_bytes);
  sum_elements_ = static_cast<Index>(elements);
  sums_ = slices_ == 1 ? team.own.reserve(elements, tools.real_bytes)
                       : team.shared.reserve(elements * double(slices_) * double(blocks_.tasks()),
                                             tools.real_bytes);
}

Window GradientPlan::filter_window(Index block) const {
  Window window = blocks_.window(block);
  for (const Axis axis : spatial_axes) {
    const CorrelationAxis& along = correlation.along(axis);
    window.first[axis] = along.phases[0].first_tap;
    window.count[axis] = along.phases[0].taps;
    window.step[axis] = along.filter_step;
  }
  return window;
}

void GradientPlan::run(const Tensors& tensors, void* workspace, Stream /*stream*/) const {
  const Parties parties = correlation.bind(tensors);
  const Arrangement arrangement = filter_arrangement(tools.lanes);
  const Index blocks = blocks_.tasks();
  const auto shared_sums = [&](Index slice, Index block) {
    return sums_.in(workspace) + (slice * blocks + block) * sum_elements_;
  };
  const auto deliver = [&](const Volume& sums, const Window& window, void* scratch) {
    tools.porter.deliver(sums, arrangement, {parties.filter, std::nullopt, correlation.epilogue},
                         window, finishing_room_.in(scratch));
  };

  team.for_each_task(slices_ * blocks, workspace, [&](Index number, void* scratch) {
    const Index slice = number / blocks;
    const Window window = filter_window(number % blocks);
    const Pointer room = slices_ == 1 ? sums_.in(scratch) : shared_sums(slice, number % blocks);
    const Volume sums = make_tile(room, window.count, arrangement);
    const auto start_of = [&](Index one) {
      return one * (pieces_ / slices_) + std::min(one, pieces_ % slices_);
    };
    sum(parties, window, {start_of(slice), start_of(slice + 1)}, sums, scratch);
    if (slices_ == 1) deliver(sums, window, scratch);
  });
  if (slices_ == 1) return;
  team.for_each_task(blocks, workspace, [&](Index block, void* scratch) {
    const Window window = filter_window(block);
    const Volume sums = make_tile(shared_sums(0, block), window.count, arrangement);
    for (Index slice = 1; slice < slices_; ++slice)
      tools.porter.add(shared_sums(slice, block), sums);
    deliver(sums, window, scratch);
  });
}

}  // namespace faltung::cpu
