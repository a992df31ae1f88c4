#include "cpu/algorithms/indirect/indirect.hpp"

#include <fmt/core.h>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {
namespace {

// Each has a row in a task's table.
constexpr Index most_taps = 1024;
// With fewer, a tile of sums spends its time on addresses.
constexpr Index least_channels = 4;

bool is_depthwise(const Correlation& correlation) {
  const Parties& shapes = correlation.shapes;
  return shapes.image.size[channel_axis] == 1 && shapes.result.size[channel_axis] == 1;
}

std::string refusal_to_slide(const Correlation& correlation, Index taps) {
  const Parties& shapes = correlation.shapes;
  const Index lanes = indirect_kernels().lanes;
  const Index channels = shapes.result.size[group_axis];
  if (channels < std::max<Index>(lanes, 2)) return "the channels do not fill a vector";
  if (shapes.image.stride[group_axis] != 1 || shapes.result.stride[group_axis] != 1 ||
      (shapes.bias && shapes.bias->stride[group_axis] != 1))
    return "the channels of a pixel do not adjoin";
  if (taps > most_chain) return fmt::format("the filter has more than {} taps", most_chain);
  if (correlation.epilogue.beta != 0 && channels % lanes != 0)
    return "with a beta, the channels must fill whole vectors";
  return "";
}

std::string refusal_to_multiply(const Correlation& correlation, Index taps) {
  const Parties& shapes = correlation.shapes;
  const Index channels = shapes.image.size[channel_axis];
  if (channels < least_channels)
    return fmt::format("a group reads fewer than {} channels", least_channels);
  if (shapes.image.stride[channel_axis] != 1 ||
      (shapes.result.size[channel_axis] > 1 && shapes.result.stride[channel_axis] != 1))
    return "the channels of a pixel do not adjoin";
  // Its chains are half full at least, and their sums are one more chain.
  if (taps > most_taps || taps * channels > most_chain * most_chain / 2)
    return "a result sums too many terms";
  return "";
}

class Indirect final : public EstimatedAlgorithm {
 public:
  Indirect() : EstimatedAlgorithm(0) {}

  std::string_view name() const override { return "indirect"; }
  std::string version() const override { return version_with({"cpu/algorithms/indirect/"}); }

 private:
  Offer list_configs(const Problem& problem) const override {
    if (problem.pass() == Pass::backward_filter) return refuse("it has no backward-filter pass");
    if (problem.dtype() != DType::f32) return refuse("it takes f32 only");
    const Correlation correlation(problem);
    const Coordinates& filter = correlation.shapes.filter.size;
    const Index taps = filter[z_axis] * filter[y_axis] * filter[x_axis];
    const std::string reason = is_depthwise(correlation) ? refusal_to_slide(correlation, taps)
                                                         : refusal_to_multiply(correlation, taps);
    return reason.empty() ? Offer{{Config{}}} : refuse(reason);
  }

  PlanEstimate estimate(const Problem& problem, const Config& /*config*/) const override {
    Correlation correlation(problem);
    correlation.merge_plain_axes();
    return (is_depthwise(correlation) ? estimate_indirect_slide : estimate_indirect_product)(
        correlation, threads_for(problem));
  }
};

}  // namespace

PhaseGrid::PhaseGrid(const Correlation& correlation, Index number)
    : numbers(correlation.phase_numbers(number)) {
  results[outer_axis] = correlation.shapes.result.size[outer_axis];
  for (const Axis axis : spatial_axes) {
    const CorrelationAxis& along = correlation.along(axis);
    phases[axis] = along.phases[numbers[axis]];
    results[axis] = ceil_div(correlation.shapes.result.size[axis] - numbers[axis], along.period);
    taps *= phases[axis].taps;
  }
}

Coordinates PhaseGrid::place_of(Index pixel) const {
  Coordinates place{};
  for (const Axis axis : {x_axis, y_axis, z_axis}) {
    place[axis] = pixel % results[axis];
    pixel /= results[axis];
  }
  place[outer_axis] = pixel;
  return place;
}

Window PhaseGrid::filter_window(const Correlation& correlation) const {
  Window window;
  for (const Axis axis : spatial_axes) {
    window.first[axis] = phases[axis].first_tap;
    window.count[axis] = phases[axis].taps;
    window.step[axis] = correlation.along(axis).filter_step;
  }
  return window;
}

std::vector<PhaseGrid> list_phases(const Correlation& correlation) {
  std::vector<PhaseGrid> grids;
  grids.reserve(correlation.phase_count());
  for (Index number = 0; number < correlation.phase_count(); ++number)
    grids.emplace_back(correlation, number);
  return grids;
}

const float* PixelLister::image_row(const Coordinates& place, Index tap_z, Index tap_y) const {
  const Volume& image = parties.image;
  Index offset = place[outer_axis] * image.stride[outer_axis] + group * image.stride[group_axis];
  for (const auto& [axis, tap] : {std::pair(z_axis, tap_z), std::pair(y_axis, tap_y)}) {
    const CorrelationAxis& along = correlation.along(axis);
    const Index at =
        grid.phases[axis].start + place[axis] * along.image_step + tap * along.tap_step;
    if (at < 0 || at >= image.size[axis]) return nullptr;
    offset += at * image.stride[axis];
  }
  return image.data.as<const float>() + offset;
}

void PixelLister::list_inputs(const float* row, Index first, Index step,
                              std::span<const float*> table) const {
  const Index size = row == nullptr ? 0 : parties.image.size[x_axis];
  const Index stride = parties.image.stride[x_axis];
  Index begin = 0;
  Index end = std::ssize(table);
  while (begin < end && first + begin * step < 0) table[begin++] = zeros;
  while (begin < end && first + (end - 1) * step >= size) table[--end] = zeros;
  for (Index at = begin; at < end; ++at) table[at] = row + (first + at * step) * stride;
}

void PixelLister::list_outputs(const Coordinates& place, std::span<float*> table) const {
  const Volume& result = parties.result;
  Index offset = place[outer_axis] * result.stride[outer_axis] + group * result.stride[group_axis];
  for (const Axis axis : spatial_axes)
    offset +=
        (place[axis] * correlation.along(axis).period + grid.numbers[axis]) * result.stride[axis];
  float* const first = result.data.as<float>() + offset;
  const Index period = correlation.along(x_axis).period;
  const Index stride = result.stride[x_axis];
  for (Index at = 0; at < std::ssize(table); ++at) table[at] = first + at * period * stride;
}

std::unique_ptr<const Algorithm> make_indirect() { return std::make_unique<Indirect>(); }

}  // namespace faltung::cpu
