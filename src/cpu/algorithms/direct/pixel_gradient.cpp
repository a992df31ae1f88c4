// Backward-filter with lanes along the pixels, for groups with too few channels to fill a vector.
// Each weight has a vector of sums, whose lanes are added at the end of a slice.
#include "cpu/algorithms/direct/gradient_sizes.hpp"
#include "cpu/tiling/gradient_plan.hpp"

namespace faltung::cpu {
namespace {

class PixelGradientPlan final : public GradientPlan {
 public:
  explicit PixelGradientPlan(const GradientSizes& sizes)
      : GradientPlan(sizes.correlation, sizes.tools, sizes.blocks, sizes.tiles.tasks(),
                     sizes.threads),
        sizes_(sizes),
        lanewise_(multiply_kernels(correlation.dtype).lanewise),
        last_lanes_(correlation.shapes.result.size[x_axis] % tools.vector()) {
    const Window block{.count = sizes.blocks.block};
    const Window tile{.count = sizes.tiles.block};
    image_ = team.own.reserve(sizes.row_phases.elements(sizes.image_window(block, tile).count),
                              tools.real_bytes);
    result_ = team.own.reserve(
        tile_elements(GradientSizes::result_window(block, tile).count, sizes.halo.arrangement()),
        tools.real_bytes);
    lane_sums_ = team.own.reserve(sizes.sum_bytes(block.count), 1);
    lane_sums_.element_bytes = tools.real_bytes;
    row_table_ = team.own.reserve_table(double(block.count[channel_axis]) * double(sizes.taps));
    column_table_ = team.own.reserve_table(double(block.count[outer_axis]));
    step_table_ = team.own.reserve_table(pixels_in(tile.count) / double(tools.vector()));
  }

 private:
  // A row's last vector may reach past its end, where a NaN in x would meet zeros that are no
  // terms. So such vectors have sums of their own, of which those lanes are left out.
  void sum(const Task& task, Slice slice) const override {
    const Index vector = tools.vector();
    const Index weights = task.sums.size[group_axis] * task.sums.size[channel_axis] * sizes_.taps *
                          task.sums.size[outer_axis];
    const Pointer whole_sums = lane_sums_.in(task.scratch);
    const Pointer last_sums = whole_sums + weights * vector;
    std::fill_n(whole_sums.address, 2 * weights * vector * tools.real_bytes, std::byte{0});
    for (Index number = slice.begin; number < slice.end; ++number) {
      const Window tile = sizes_.tiles.window(number);
      const Volume image = load_image(task, sizes_.image_window(task.block, tile));
      const Volume result =
          tools.packer.fetch(task.parties.result, GradientSizes::result_window(task.block, tile),
                             sizes_.halo.arrangement(), result_.in(task.scratch));
      const bool has_last =
          tile.first[x_axis] + tile.count[x_axis] > correlation.shapes.result.size[x_axis];
      const Index whole = tile.count[x_axis] / vector - (has_last ? 1 : 0);
      if (whole > 0) multiply(task, image, result, {0, whole}, whole_sums);
      if (has_last) multiply(task, image, result, {whole, 1}, last_sums);
    }
    for (Index weight = 0; weight < weights; ++weight) {
      double total = 0;
      for (Index lane = 0; lane < vector; ++lane) total += whole_sums.read(weight * vector + lane);
      for (Index lane = 0; lane < last_lanes_; ++lane)
        total += last_sums.read(weight * vector + lane);
      task.sums.data.write(weight, total);
    }
  }

  Volume load_image(const Task& task, const Window& window) const {
    const Volume& image = task.parties.image;
    const Pointer room = image_.in(task.scratch);
    return sizes_.row_phases.count() > 1
               ? sizes_.row_phases.load(tools.packer, image, window, room)
               : tools.packer.fetch(image, window, sizes_.halo.arrangement(), room);
  }

  // Adds those vectors of each row.
  void multiply(const Task& task, const Volume& image, const Volume& result, Range vectors,
                Pointer lane_sums) const {
    const Volume& sums = task.sums;
    const Index vector = tools.vector();
    const auto over_taps = [&](Axis axis, Index step) {
      return Loop{sums.size[axis], step * image.stride[axis], vector * sums.stride[axis]};
    };
    const auto over_pixels = [&](Axis axis) {
      return Loop{result.size[axis], sizes_.halo.per_result(axis) * image.stride[axis],
                  result.stride[axis]};
    };
    auto* const table = row_table_.in(task.scratch).as<Offsets>();
    const auto rows = list_offsets(
        table, {over_taps(channel_axis, 1), over_taps(z_axis, sizes_.halo.per_tap(z_axis)),
                over_taps(y_axis, sizes_.halo.per_tap(y_axis)), over_taps(x_axis, 0)});
    sizes_.row_phases.add_taps({table, rows.size()}, &Offsets::from, sums.size[x_axis], image);
    lanewise_({image.data + vectors.first * vector,
               result.data + vectors.first * vector,
               lane_sums,
               rows,
               list_offsets(column_table_.in(task.scratch).as<Offsets>(),
                            {{sums.size[outer_axis], result.stride[channel_axis], vector}}),
               list_offsets(step_table_.in(task.scratch).as<Offsets>(),
                            {over_pixels(outer_axis),
                             over_pixels(z_axis),
                             over_pixels(y_axis),
                             {vectors.count, vector, vector}}),
               true,
               {sums.size[group_axis], image.stride[group_axis], result.stride[group_axis],
                vector * sums.stride[group_axis]}});
  }

  GradientSizes sizes_;
  decltype(MultiplyKernels::lanewise) lanewise_;
  // Those of a row's last vector that are pixels, unless it is whole.
  Index last_lanes_;
  Ledger::Entry image_;
  Ledger::Entry result_;
  Ledger::Entry lane_sums_;
  Ledger::Entry row_table_;
  Ledger::Entry column_table_;
  Ledger::Entry step_table_;
};

}  // namespace

ExecutablePtr make_pixel_gradient(const GradientSizes& sizes) {
  return std::make_shared<PixelGradientPlan>(sizes);
}

}  // namespace faltung::cpu
