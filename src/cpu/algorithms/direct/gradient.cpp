// Backward-filter. Tiles of the image and the result are multiplied with pixels for steps, into
// sums with a row for each channel and tap.
#include <bit>
#include <cmath>

#include "cpu/algorithms/direct/gradient_sizes.hpp"
#include "cpu/tiling/gradient_plan.hpp"

namespace faltung::cpu {
namespace {

// None if the window has gaps in memory.
NextBytes bytes_of(const Volume& tensor, const Window& window) {
  Index first = 0;
  Index span = 1;
  Index elements = 1;
  for (int axis = 0; axis < axis_count; ++axis) {
    const Index begin = std::max<Index>(window.first[axis], 0);
    const Index count =
        std::min(window.first[axis] + window.count[axis], tensor.size[axis]) - begin;
    if (count <= 0 || window.step[axis] != 1) return {};
    first += begin * tensor.stride[axis];
    span += (count - 1) * tensor.stride[axis];
    elements *= count;
  }
  if (span != elements) return {};
  return {std::bit_cast<std::uintptr_t>((tensor.data + first).address),
          elements * tensor.data.element_bytes};
}

class DirectGradientPlan final : public GradientPlan {
 public:
  explicit DirectGradientPlan(const GradientSizes& sizes)
      : GradientPlan(sizes.correlation, sizes.tools, sizes.blocks, sizes.tiles.tasks(),
                     sizes.threads),
        sizes_(sizes) {
    const Window block{.count = sizes.blocks.block};
    const Window tile{.count = sizes.tiles.block};
    image_ = team.own.reserve(
        tile_elements(sizes.image_window(block, tile).count, sizes.halo.arrangement()),
        tools.real_bytes);
    result_ = team.own.reserve(tile_elements(GradientSizes::result_window(block, tile).count,
                                             image_arrangement(tools.lanes)),
                               tools.real_bytes);
    row_table_ = team.own.reserve_table(double(block.count[channel_axis]) * double(sizes.taps));
    column_table_ = team.own.reserve_table(double(block.count[outer_axis]));
    step_table_ = team.own.reserve_table(pixels_in(tile.count));
    if (correlation.from_dy)
      measures_ = team.own.reserve(
          double(lane_rows * block.count[outer_axis] * block.count[group_axis]), tools.real_bytes);
  }

 private:
  void sum(const Task& task, Slice slice) const override {
    const auto& [parties, block, block_number, sums, workspace, scratch] = task;
    for (Index number = slice.begin; number < slice.end; ++number) {
      const Window tile = sizes_.tiles.window(number);
      const Volume image = tools.packer.load(parties.image, sizes_.image_window(block, tile),
                                             sizes_.halo.arrangement(), image_.in(scratch));
      const Window window = GradientSizes::result_window(block, tile);
      const Arrangement arrangement = image_arrangement(tools.lanes);
      const Pointer room = result_.in(scratch);
      // A product reads all channels of a pixel in a row, so their strides do not matter.
      const bool may_stay = tools.lanes == Lanes::channels && !correlation.from_dy;
      const Volume result = may_stay ? tools.packer.fetch(parties.result, window, arrangement, room)
                                     : tools.packer.load(parties.result, window, arrangement, room);
      if (sizes_.skips_padding || (correlation.from_dy && !is_finite(result, scratch))) {
        multiply_by_tap(image, result, sums, tile, number > slice.begin, scratch);
      } else {
        multiply(image, result, sums, number > slice.begin, scratch,
                 number + 1 < slice.end ? bytes_of_tile(task, number + 1) : NextBytes());
      }
    }
  }

  // The larger of its two parts, among those that lie in one piece.
  NextBytes bytes_of_tile(const Task& task, Index number) const {
    if (task.block.count[group_axis] > 1) return {};
    const Window tile = sizes_.tiles.window(number);
    return std::max(bytes_of(task.parties.image, sizes_.image_window(task.block, tile)),
                    bytes_of(task.parties.result, GradientSizes::result_window(task.block, tile)),
                    [](NextBytes one, NextBytes other) { return one.count < other.count; });
  }

  // It may also say no for values whose squares overflow.
  bool is_finite(const Volume& tile, void* scratch) const {
    Pixels pixels = tools.pixels_of(tile);
    pixels.rows.count *= tile.size[outer_axis] * tile.size[z_axis];
    // The groups of a pixel follow each other.
    pixels.vectors.count *= tile.size[group_axis];
    const Pointer measures = measures_.in(scratch);
    tools.magnitudes.measure_lanes(pixels, measures);
    double energy = 0;
    for (Index lane = 0; lane < pixels.vectors.count * tools.vector(); ++lane)
      energy += measures.read(lane);
    return std::isfinite(energy);
  }

  // Each tap takes only the pixels at which it meets the image. Where dy is that, the zeros around
  // it are no terms of the sums, and must not meet a NaN or an infinity in x.
  void multiply_by_tap(const Volume& image, const Volume& result, const Volume& sums,
                       const Window& tile, bool accumulates, void* scratch) const {
    const Halo& halo = sizes_.halo;
    for (Index number = 0; number < sizes_.taps; ++number) {
      Volume under = image;
      Volume pixels = result;
      Volume own = sums;
      for (Index rest = number; const Axis axis : spatial_axes) {
        const CorrelationAxis& along = correlation.along(axis);
        const Index tap = rest % sums.size[axis];
        rest /= sums.size[axis];
        const Index start =
            tile.first[axis] * along.image_step + along.phases[0].start + tap * along.tap_step;
        const Index begin =
            std::clamp<Index>(ceil_div(-start, along.image_step), 0, tile.count[axis]);
        const Index end = ceil_div(correlation.shapes.image.size[axis] - start, along.image_step);
        pixels.size[axis] = std::clamp(end, begin, tile.count[axis]) - begin;
        pixels.data = pixels.data + begin * result.stride[axis];
        under.data = under.data + (begin * halo.per_result(axis) + tap * halo.per_tap(axis)) *
                                      image.stride[axis];
        own.data = own.data + tap * sums.stride[axis];
        own.size[axis] = 1;
      }
      multiply(under, pixels, own, accumulates, scratch);
    }
  }

  void multiply(const Volume& image, const Volume& result, const Volume& sums, bool accumulates,
                void* scratch, NextBytes next = {}) const {
    const Halo& halo = sizes_.halo;
    const auto over_taps = [&](Axis axis) {
      return Loop{sums.size[axis], halo.per_tap(axis) * image.stride[axis], sums.stride[axis]};
    };
    const auto over_pixels = [&](Axis axis) {
      return Loop{result.size[axis], halo.per_result(axis) * image.stride[axis],
                  result.stride[axis]};
    };
    const Loop over_channels{sums.size[channel_axis], image.stride[channel_axis],
                             sums.stride[channel_axis]};
    // Neighbouring rows share cache lines of the image.
    const bool is_planar = halo.is_planar() || tools.lanes == Lanes::groups;
    const Index together = tools.channels_per_vector();
    const Index bundle = tools.bundle();
    tools.multiply(
        {image.data,
         result.data,
         sums.data,
         list_offsets(row_table_.in(scratch).as<Offsets>(),
                      {is_planar ? over_channels : Loop{}, over_taps(z_axis), over_taps(y_axis),
                       over_taps(x_axis), is_planar ? Loop{} : over_channels}),
         list_offsets(column_table_.in(scratch).as<Offsets>(),
                      {{sums.size[outer_axis] / together, together * result.stride[channel_axis],
                        together * sums.stride[outer_axis]}}),
         list_offsets(step_table_.in(scratch).as<Offsets>(),
                      {over_pixels(outer_axis), over_pixels(z_axis), over_pixels(y_axis),
                       over_pixels(x_axis)}),
         accumulates,
         {sums.size[group_axis] / bundle, bundle * image.stride[group_axis],
          bundle * result.stride[group_axis], bundle * sums.stride[group_axis]},
         next});
  }

  GradientSizes sizes_;
  Ledger::Entry image_;
  Ledger::Entry result_;
  Ledger::Entry measures_;
  Ledger::Entry row_table_;
  Ledger::Entry column_table_;
  Ledger::Entry step_table_;
};

}  // namespace

PlanEstimate estimate_direct_gradient(const DirectRecipe& recipe) {
  const GradientSizes sizes(recipe);
  const Blocking& blocks = sizes.blocks;
  // The blocks were weighed with tiles of the usual shape, and these are the real ones.
  const double in_blocks =
      double(blocks.tasks()) / double(ceil_div(blocks.size[x_axis], blocks.block[x_axis]));
  const double cycles =
      std::min(blocks.cycles(recipe.threads),
               1.1 * in_blocks * sizes.tiles.cycles(1) / recipe.threads + blocks.task.cycles / 4);
  return {cycles * (sizes.skips_padding ? sizes.visible_share : 1),
          sizes.tiles.task.bytes + sizes.sum_bytes(blocks.block), [sizes]() -> ExecutablePtr {
            if (sizes.tools.lanes == Lanes::pixels) return make_pixel_gradient(sizes);
            return std::make_shared<DirectGradientPlan>(sizes);
          }};
}

}  // namespace faltung::cpu
