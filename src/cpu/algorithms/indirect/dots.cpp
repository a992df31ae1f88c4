// Groups with too few result channels to fill vectors, or too few pixels to repay packing the
// filter. The lanes run along the image's channels, and are added at the end. A task takes a range
// of one phase's pixels, and of the result channels.
#include "cpu/algorithms/indirect/pixel_tables.hpp"
#include "cpu/tiling/costs.hpp"

namespace faltung::cpu {
namespace {

// Every height of the kernel's tile divides it.
constexpr Index dot_grain = 12;
// And every width this.
constexpr Index output_grain = 24;
constexpr Index most_dot_pixels = 192;
constexpr Arrangement dot_arrangement{
    {group_axis, outer_axis, z_axis, y_axis, x_axis, channel_axis}};

struct Dots {
  Dots(const Correlation& correlation, int threads)
      : correlation(correlation),
        grids(list_phases(correlation)),
        team{threads},
        groups(correlation.shapes.result.size[group_axis]),
        padded_inputs(round_up(correlation.shapes.image.size[channel_axis], kernels.lanes)),
        outputs(correlation.shapes.result.size[channel_axis]) {
    for (const PhaseGrid& grid : grids) {
      first_taps.push_back(std::exchange(all_taps, all_taps + grid.taps));
      most_taps = std::max(most_taps, grid.taps);
    }
    const Index pixels = grids[0].results[outer_axis] * grids[0].pixels();
    const Index wanted = ceil_div<Index>(threads == 1 ? 1 : 4 * threads, groups);
    task_pixels = std::min(round_up(ceil_div(pixels, wanted), dot_grain), most_dot_pixels);
    pixel_parts = ceil_div(pixels, task_pixels);
    if (pixels < dot_grain) task_pixels = pixels;
    task_outputs = round_up(ceil_div(outputs, ceil_div(wanted, pixel_parts)), output_grain);
    output_parts = ceil_div(outputs, task_outputs);
  }

  Index tasks() const { return groups * pixel_parts * output_parts; }

  double cycles() const {
    const double steps = double(all_taps) * grids[0].tiled_share(correlation) *
                         double(padded_inputs) / double(kernels.lanes);
    const auto phases = static_cast<double>(grids.size());
    const auto columns = double(std::min(outputs, task_outputs));
    const double pixel =
        steps * std::max(0.55 * columns, 0.8) + 3 * double(all_taps) + phases * (10 + 8 * columns);
    const Volume& filter = correlation.shapes.filter;
    return (double(task_pixels) * pixel + 300 * phases) *
               double(ceil_div<Index>(tasks(), team.threads)) +
           (is_in_place ? 0 : cycles_to_move(filter, filter.size) / team.threads);
  }

  Correlation correlation;
  std::vector<PhaseGrid> grids;
  IndirectKernels kernels = indirect_kernels();
  bool is_in_place = dots_read_filter_in_place(correlation);
  Team team;
  Index groups;
  // In a group.
  Index padded_inputs;
  Index outputs;
  // Of each phase, among the taps of all.
  std::vector<Index> first_taps;
  Index all_taps = 0;
  Index most_taps = 0;
  Index task_pixels = 0;
  Index pixel_parts = 0;
  Index task_outputs = 0;
  Index output_parts = 0;
};

class DotPlan final : public PreparingPlan, private Dots {
 public:
  explicit DotPlan(const Dots& dots)
      : Dots(dots), tables_(correlation, most_taps, task_pixels, false, team.own) {
    if (is_in_place) return;
    team.shared.reserve(double(groups) * double(outputs * all_taps * padded_inputs), sizeof(float));
  }

  std::size_t workspace_bytes() const override { return team.workspace_bytes(); }
  std::size_t prepared_bytes() const override { return team.shared.bytes(); }

  void prepare(const void* w, void* prepared, void* workspace, Stream /*stream*/) const override {
    constexpr Index least_elements = 16384;
    const Volume filter = correlation.bind({.w = w}).filter;
    const Index parts = std::clamp<Index>(outputs * all_taps * padded_inputs / least_elements, 1,
                                          std::min<Index>(outputs, team.threads));
    team.for_each_task(groups * parts, workspace, [&](Index number, void* /*scratch*/) {
      const Range own = part_of(outputs, parts, number % parts);
      for (Index phase = 0; phase < std::ssize(grids); ++phase) {
        if (grids[phase].taps == 0) continue;
        Window window = grids[phase].filter_window(correlation);
        window.first[group_axis] = number / parts;
        window.first[outer_axis] = own.first;
        window.count[outer_axis] = own.count;
        window.count[channel_axis] = padded_inputs;
        packer_.load(filter, window, dot_arrangement,
                     Pointer{static_cast<std::byte*>(prepared), sizeof(float)} +
                         offset_of(number / parts, phase, own.first));
      }
    });
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const Parties parties = correlation.bind(tensors);
    team.for_each_task(tasks(), workspace, [&](Index task, void* scratch) {
      const Index number = task / output_parts;
      const Index skipped = task % output_parts * task_outputs;
      const Range own{skipped, std::min(task_outputs, outputs - skipped)};
      const Index group = number % groups;
      const Index first = number / groups * task_pixels;
      for (Index phase = 0; phase < std::ssize(grids); ++phase) {
        const PhaseGrid& grid = grids[phase];
        const Index count = std::min(task_pixels, grid.results[outer_axis] * grid.pixels() - first);
        if (count <= 0) continue;
        const PixelLister lister{correlation, grid, parties, group, tables_.zeros()};
        const auto [input, pixels] = tables_.list(lister, {first, count}, scratch);
        const float* const bias = tables_.gather_bias(lister, own, scratch);
        const IndirectOutput output{pixels, own.first, own.count,
                                    bias == nullptr ? nullptr : bias + own.first,
                                    correlation.epilogue};
        const Volume& given = parties.filter;
        const float* const filter =
            is_in_place ? given.data.as<const float>() + group * given.stride[group_axis] +
                              own.first * given.stride[outer_axis]
                        : static_cast<const float*>(tensors.w) + offset_of(group, phase, own.first);
        const Index stride = is_in_place ? given.stride[outer_axis] : grid.taps * padded_inputs;
        kernels.dot({input, filter, stride, image_after(lister, {first, count}), output});
      }
    });
  }

 private:
  Index offset_of(Index group, Index phase, Index channel) const {
    return ((group * all_taps + first_taps[phase]) * outputs + channel * grids[phase].taps) *
           padded_inputs;
  }

  TilePacker packer_{DType::f32, DType::f32};
  PixelTables tables_;
};

}  // namespace

bool dots_read_filter_in_place(const Correlation& correlation) {
  const Volume& filter = correlation.shapes.filter;
  return correlation.phase_count() == 1 && filter.stride[channel_axis] == 1 &&
         std::ranges::all_of(spatial_axes, [&](Axis axis) { return filter.size[axis] == 1; });
}

PlanEstimate estimate_indirect_dots(const Correlation& correlation, int threads) {
  const Dots dots(correlation, threads);
  return {dots.cycles(), double(dots.most_taps * dots.task_pixels) * sizeof(float*),
          [dots] { return std::make_shared<DotPlan>(dots); }};
}

}  // namespace faltung::cpu
