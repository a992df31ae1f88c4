#include "cpu/tiling/correlation.hpp"

#include <algorithm>
#include <numeric>

#include "problem/checked.hpp"
#include "problem/operands.hpp"

namespace faltung::cpu {
namespace {

Index phases_on(const SpatialAxis& axis) { return std::min(axis.stride, axis.in); }

CorrelationAxis reversed(const SpatialAxis& a) {
  const Index common = std::gcd(a.stride, a.dilation);
  const Index tap_period = a.stride / common;
  CorrelationAxis axis{a.stride, 1, a.dilation / common, -tap_period, {}};
  const Index search_end = std::min(tap_period, a.taps);
  for (Index phase = 0; phase < phases_on(a); ++phase) {
    Index tap = 0;
    while (tap < search_end && (phase + a.pad - tap * a.dilation) % a.stride != 0) ++tap;
    const Index taps = tap < search_end ? ceil_div(a.taps - tap, tap_period) : 0;
    const Index last = taps > 0 ? tap + (taps - 1) * tap_period : 0;
    axis.phases.push_back({(phase + a.pad - last * a.dilation) / a.stride, taps, last});
  }
  return axis;
}

Volume volume_of(const Geometry& g, const Strides& strides, Index outer, Index channels,
                 Index SpatialAxis::* extent) {
  Volume volume{{}, {outer, 1, 1, 1, g.groups, channels}, {}};
  volume.stride[outer_axis] = strides.outer;
  volume.stride[channel_axis] = strides.channel;
  if (g.groups > 1) {
    volume.stride[group_axis] =
        extent == &SpatialAxis::taps ? outer * strides.outer : channels * strides.channel;
  }
  for (int axis = 0; axis < 3; ++axis) {
    volume.size[z_axis + axis] = g.axes[axis].*extent;
    volume.stride[z_axis + axis] = strides.space[axis];
  }
  return volume;
}

}  // namespace

Correlation::Correlation(const Problem& problem, bool from_dy)
    : pass(problem.pass()),
      dtype(problem.dtype()),
      from_dy(from_dy),
      epilogue(epilogue_of(problem)),
      padding_mode(problem.options().prologue.padding_mode),
      has_scale(has(problem, Operand::scale)),
      has_wide_bias(block_parts(problem).wide_bias) {
  const Geometry g = geometry_of(problem);
  auto& [image, filter, result, bias] = shapes;
  image = volume_of(g, g.x, g.batch, g.in_channels, &SpatialAxis::in);
  filter = volume_of(g, g.w, g.out_channels, g.in_channels, &SpatialAxis::taps);
  result = volume_of(g, g.y, g.batch, g.out_channels, &SpatialAxis::out);
  for (Volume* volume : {&image, &filter, &result}) {
    volume->data.element_bytes = static_cast<Index>(size_of(dtype));
  }
  filter_origin = g.w_origin;
  if (from_dy) {
    std::swap(image, result);
    std::swap(filter.size[outer_axis], filter.size[channel_axis]);
    std::swap(filter.stride[outer_axis], filter.stride[channel_axis]);
  }
  if (const std::optional<TensorDesc> given = problem.bias()) {
    const Index channels = result.size[channel_axis];
    bias = {result.data,
            {1, 1, 1, 1, g.groups, channels},
            {0, 0, 0, 0, g.groups > 1 ? channels * g.bias_stride : 0, g.bias_stride}};
    bias->data.element_bytes = static_cast<Index>(size_of(given->dtype));
  }
  for (int axis = 0; axis < 3; ++axis) {
    const SpatialAxis& a = g.axes[axis];
    axes[axis] =
        from_dy ? reversed(a) : CorrelationAxis{1, a.stride, a.dilation, 1, {{-a.pad, a.taps, 0}}};
  }
}

Parties Correlation::bind(const Tensors& tensors) const {
  const bool writes_filter = pass == Pass::backward_filter;
  const void* const other = from_dy ? tensors.x : tensors.dy;
  Parties parties{shapes.image.at(from_dy ? tensors.dy : tensors.x),
                  shapes.filter.at(writes_filter ? tensors.out : tensors.w, filter_origin),
                  shapes.result.at(writes_filter ? other : tensors.out), std::nullopt};
  if (shapes.bias) parties.bias = shapes.bias->at(tensors.bias);
  return parties;
}

Index Correlation::phase_count() const {
  return std::ssize(axes[0].phases) * std::ssize(axes[1].phases) * std::ssize(axes[2].phases);
}

Coordinates Correlation::phase_numbers(Index number) const {
  Coordinates numbers{};
  for (const Axis axis : {x_axis, y_axis, z_axis}) {
    numbers[axis] = number % std::ssize(along(axis).phases);
    number /= std::ssize(along(axis).phases);
  }
  return numbers;
}

Window Correlation::all_phases(Window block) const {
  for (const Axis axis : spatial_axes) {
    const CorrelationAxis& a = along(axis);
    block.first[axis] *= a.period;
    block.count[axis] = (block.count[axis] - 1) * a.period + std::ssize(a.phases);
  }
  return block;
}

double Correlation::visible_share(Axis axis, Index phase) const {
  const CorrelationAxis& a = along(axis);
  const Index results = ceil_div(shapes.result.size[axis] - phase, a.period);
  const Index taps = a.phases[phase].taps;
  double visible = 0;
  for (Index tap = 0; tap < taps; ++tap) {
    const Index start = a.phases[phase].start + tap * a.tap_step;
    const auto results_before = [&](Index place) {
      return std::clamp<Index>(ceil_div(place - start, a.image_step), 0, results);
    };
    visible += double(results_before(shapes.image.size[axis]) - results_before(0));
  }
  return visible / std::max(1.0, double(taps) * double(results));
}

void Correlation::merge_plain_axes() {
  const auto is_plain = [&](Axis axis) {
    const CorrelationAxis& a = along(axis);
    return a.period == 1 && a.image_step == 1 && a.phases[0].start == 0 &&
           shapes.filter.size[axis] == 1 && shapes.image.size[axis] == shapes.result.size[axis];
  };
  for (const Axis axis : {y_axis, z_axis}) {
    const auto continues = [&](const Volume& volume) {
      return volume.stride[axis] == volume.stride[x_axis] * volume.size[x_axis];
    };
    if (!is_plain(x_axis) || !is_plain(axis) || !continues(shapes.image) ||
        !continues(shapes.result)) {
      return;
    }
    for (Volume* volume : {&shapes.image, &shapes.result}) {
      volume->size[x_axis] *= std::exchange(volume->size[axis], 1);
    }
  }
}

double count_phases(const Problem& problem) {
  if (problem.pass() != Pass::backward_data) return 1;
  double count = 1;
  for (const SpatialAxis& axis : geometry_of(problem).axes) count *= double(phases_on(axis));
  return count;
}

double count_terms(const Problem& problem) {
  const Dims& image = (problem.pass() == Pass::forward ? problem.x() : problem.y()).shape;
  double count = double(image[1]) / double(problem.options().groups);
  for (int axis = 2; axis < image.size(); ++axis)
    count *= double(std::min(image[axis], problem.w().shape[axis]));
  return count;
}

}  // namespace faltung::cpu
