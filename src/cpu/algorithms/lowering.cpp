#include "cpu/algorithms/lowering.hpp"

#include <numeric>

#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung::cpu {
namespace {

// A stride-free view of one spatial axis: result `i` and tap `t` meet the image at
// `start + i * result_step + t * tap_step`.
struct AxisMap {
  Index image_size;
  Index start;
  Index results;
  Index result_step;
  Index taps;
  Index tap_step;
};

// The tensors of a product by their part in it. `filter.outer` goes with the result's channels.
struct Roles {
  std::array<AxisMap, 3> axes;
  Index batch;
  Index image_channels;
  Index result_channels;
  bool channels_last;
  Strides image;
  Strides filter;
  Strides result;
  Index filter_origin;
  Index filter_group_stride;
  Index result_origin;
};

IndexSpace single_axis(Index extent, Index stride) {
  IndexSpace space;
  space.append({extent, stride});
  return space;
}

template <class MakeAxis>
IndexSpace pixel_space(const Roles& roles, Index batch_stride, const MakeAxis& make_axis) {
  IndexSpace space = single_axis(roles.batch, batch_stride);
  for (int axis = 0; axis < 3; ++axis) space.append(make_axis(axis));
  return space;
}

// Channels and taps, ordered so that the image is read along memory.
template <class MakeAxis>
IndexSpace patch_space(const Roles& roles, Index channel_stride, const MakeAxis& make_axis) {
  IndexSpace space;
  if (!roles.channels_last) space.append({roles.image_channels, channel_stride});
  for (int axis = 0; axis < 3; ++axis) space.append(make_axis(axis));
  if (roles.channels_last) space.append({roles.image_channels, channel_stride});
  return space;
}

MatrixView patches_view(const Roles& roles) {
  MatrixView view;
  std::array<bool, 3> padded{};
  for (int axis = 0; axis < 3; ++axis) {
    const AxisMap& map = roles.axes[axis];
    const Index tap_reach = (map.taps - 1) * map.tap_step;
    padded[axis] =
        map.start + std::min<Index>(tap_reach, 0) < 0 ||
        map.start + (map.results - 1) * map.result_step + std::max<Index>(tap_reach, 0) >=
            map.image_size;
    view.origin.offset += map.start * roles.image.space[axis];
    if (padded[axis]) {
      view.origin.coordinates[axis] = map.start;
      view.limits[axis] = map.image_size;
    }
  }
  const auto moving = [&](int axis, Index extent, Index step) {
    return ViewAxis{extent, step * roles.image.space[axis], axis, padded[axis] ? step : 0};
  };
  view.rows = pixel_space(roles, roles.image.outer, [&](int axis) {
    return moving(axis, roles.axes[axis].results, roles.axes[axis].result_step);
  });
  view.columns = patch_space(roles, roles.image.channel, [&](int axis) {
    return moving(axis, roles.axes[axis].taps, roles.axes[axis].tap_step);
  });
  view.group_stride = roles.image_channels * roles.image.channel;
  return view;
}

MatrixView filter_view(const Roles& roles) {
  MatrixView view;
  view.rows = patch_space(roles, roles.filter.channel, [&](int axis) {
    return ViewAxis{roles.axes[axis].taps, roles.filter.space[axis]};
  });
  view.columns = single_axis(roles.result_channels, roles.filter.outer);
  view.origin.offset = roles.filter_origin;
  view.group_stride = roles.filter_group_stride;
  return view;
}

MatrixView result_view(const Roles& roles) {
  MatrixView view;
  view.rows = pixel_space(roles, roles.result.outer, [&](int axis) {
    return ViewAxis{roles.axes[axis].results, roles.result.space[axis]};
  });
  view.columns = single_axis(roles.result_channels, roles.result.channel);
  view.origin.offset = roles.result_origin;
  view.group_stride = roles.result_channels * roles.result.channel;
  return view;
}

Roles forward_roles(const Problem& problem, const Geometry& g) {
  Roles roles{
      {},  g.batch, g.in_channels, g.out_channels, nearest_layout(problem.x()) == Layout::nhwc,
      g.x, g.w,     g.y,           g.w_origin,     g.out_channels * g.w.outer,
      0};
  for (int axis = 0; axis < 3; ++axis) {
    const SpatialAxis& a = g.axes[axis];
    roles.axes[axis] = {a.in, -a.pad, a.out, a.stride, a.taps, a.dilation};
  }
  return roles;
}

Index phases_on(const SpatialAxis& axis) { return std::min(axis.stride, axis.in); }

// The elements of dx at `phase + i * stride` all use the same evenly spaced taps.
Roles backward_data_roles(const Problem& problem, const Geometry& g, Index phase_number) {
  Roles roles{{},
              g.batch,
              g.out_channels,
              g.in_channels,
              nearest_layout(problem.y()) == Layout::nhwc,
              g.y,
              g.w,
              g.x,
              g.w_origin,
              g.out_channels * g.w.outer,
              0};
  std::swap(roles.filter.outer, roles.filter.channel);
  for (int axis = 0; axis < 3; ++axis) {
    const SpatialAxis& a = g.axes[axis];
    const Index phase = phase_number % phases_on(a);
    phase_number /= phases_on(a);
    const Index common = std::gcd(a.stride, a.dilation);
    const Index tap_period = a.stride / common;
    const Index search_end = std::min(tap_period, a.taps);
    Index tap = 0;
    while (tap < search_end && (phase + a.pad - tap * a.dilation) % a.stride != 0) ++tap;
    roles.axes[axis] = {.image_size = a.out,
                        .start = (phase + a.pad - tap * a.dilation) / a.stride,
                        .results = ceil_div(a.in - phase, a.stride),
                        .result_step = 1,
                        .taps = tap < search_end ? ceil_div(a.taps - tap, tap_period) : 0,
                        .tap_step = -a.dilation / common};
    roles.filter_origin += tap * g.w.space[axis];
    roles.filter.space[axis] *= tap_period;
    roles.result_origin += phase * g.x.space[axis];
    roles.result.space[axis] *= a.stride;
  }
  return roles;
}

}  // namespace

Index count_products(const Problem& problem) {
  if (problem.pass() != Pass::backward_data) return 1;
  const Geometry g = geometry_of(problem);
  return phases_on(g.axes[0]) * phases_on(g.axes[1]) * phases_on(g.axes[2]);
}

std::vector<Product> lower_to_products(const Problem& problem) {
  const Geometry g = geometry_of(problem);
  std::vector<Product> products(count_products(problem));
  for (Index number = 0; Product & product : products) {
    const Roles roles = problem.pass() == Pass::backward_data
                            ? backward_data_roles(problem, g, number++)
                            : forward_roles(problem, g);
    product = {patches_view(roles), filter_view(roles),  result_view(roles), g.groups, false,
               g.bias_stride,       epilogue_of(problem)};
    if (problem.pass() == Pass::backward_filter) {
      product.left = product.left.transposed();
      std::swap(product.right, product.out);
    }
  }
  return products;
}

}  // namespace faltung::cpu
