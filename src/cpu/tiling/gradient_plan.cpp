#include "cpu/tiling/gradient_plan.hpp"

#include <atomic>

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
  // The epilogue takes whole vectors.
  const auto vector = static_cast<double>(tools.vector());
  const double elements =
      vector *
      std::ceil(tile_elements(filter_window(0).count, filter_arrangement(tools.lanes)) / vector);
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
  run_tasks(tensors, workspace);
}

bool GradientPlan::run_tasks(const Tensors& tensors, void* workspace) const {
  const Parties parties = correlation.bind(tensors);
  const Arrangement arrangement = filter_arrangement(tools.lanes);
  const Index blocks = blocks_.tasks();
  const auto shared_sums = [&](Index slice, Index block) {
    return sums_.in(workspace) + (slice * blocks + block) * sum_elements_;
  };
  const auto task_of = [&](Index block, Pointer room, void* scratch) {
    const Window window = filter_window(block);
    return Task{parties,   window, block, make_tile(room, window.count, arrangement),
                workspace, scratch};
  };
  std::atomic<bool> is_abandoned = false;
  const auto deliver = [&](const Task& task) {
    if (!review(task)) {
      is_abandoned = true;
      return;
    }
    tools.packer.deliver(task.sums, arrangement,
                         {parties.filter, std::nullopt, correlation.epilogue}, task.block,
                         finishing_room_.in(task.scratch));
  };

  team.for_each_task(slices_ * blocks, workspace, [&](Index number, void* scratch) {
    if (is_abandoned) return;
    const Index slice = number / blocks;
    const Pointer room = slices_ == 1 ? sums_.in(scratch) : shared_sums(slice, number % blocks);
    const Task task = task_of(number % blocks, room, scratch);
    const auto start_of = [&](Index one) {
      return one * (pieces_ / slices_) + std::min(one, pieces_ % slices_);
    };
    sum(task, {slice, start_of(slice), start_of(slice + 1)});
    if (slices_ == 1) deliver(task);
  });
  if (slices_ == 1) return !is_abandoned;
  team.for_each_task(blocks, workspace, [&](Index block, void* scratch) {
    if (is_abandoned) return;
    // In pairs, so that rounding errors grow only with the logarithm of the slices.
    for (Index gap = 1; gap < slices_; gap *= 2) {
      for (Index slice = 0; slice + gap < slices_; slice += 2 * gap) {
        tools.packer.add(shared_sums(slice + gap, block),
                         task_of(block, shared_sums(slice, block), scratch).sums);
      }
    }
    deliver(task_of(block, shared_sums(0, block), scratch));
  });
  return !is_abandoned;
}

}  // namespace faltung::cpu
