#include "cuda/tiling/correlation.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "algorithm/algorithm.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung::cuda {
namespace {

// Times any number of a config, this still fits an int.
constexpr Index most_step = Index{1} << 13;
constexpr double most_tiles = 0x1p30;

bool fits_int_positions(const Geometry& g, Index most_weights) {
  const auto fits = [](const SpatialAxis& a) {
    return std::max({a.in, a.out, a.taps, std::abs(a.pad)}) < most_position &&
           std::max(a.stride, a.dilation) < most_step &&
           std::max(a.out * a.stride, a.taps * a.dilation) < most_position;
  };
  double weights = double(g.groups) * double(g.in_channels) * double(g.out_channels);
  for (const SpatialAxis& axis : g.axes) weights *= double(axis.taps);
  return std::ranges::all_of(g.axes, fits) && weights < double(most_weights) &&
         g.batch < most_position && has_int_strides(g.x) && has_int_strides(g.y);
}

// A filter along the depth alone sees each plane as one long row, and tiles then span its taps.
void flatten_planes(Geometry& g) {
  auto& [depth, height, width] = g.axes;
  const auto continues = [&](const Strides& s) { return s.space[1] == s.space[2] * g.axes[2].in; };
  if (depth.taps == 1 || !is_pointwise(height) || !is_pointwise(width) || !continues(g.x) ||
      !continues(g.y) || height.in * width.in >= most_position) {
    return;
  }
  width.in = width.out = height.in * width.in;
  height = depth;
  depth = {};
  for (Strides* strides : {&g.x, &g.w, &g.y})
    strides->space[1] = std::exchange(strides->space[0], 0);
}

ImageLayout layout_of(const Geometry& g, const TensorDesc& desc, const Strides& strides,
                      Index channels, Index SpatialAxis::* size) {
  return {{nullptr,
           strides,
           int(g.batch),
           int(g.groups * channels),
           {int(g.axes[0].*size), int(g.axes[1].*size), int(g.axes[2].*size)}},
          int(size_of(desc.dtype)),
          desc.alignment,
          is_packed(desc, nearest_layout(desc)) ? desc.element_count() * Index(size_of(desc.dtype))
                                                : 0};
}

int widest_run(const ImageLayout& layout, std::initializer_list<Index> multiples) {
  const Strides& strides = layout.image.strides;
  int run = std::min(layout.alignment, TensorDesc::full_alignment) / layout.element_bytes;
  for (const Index count : {strides.outer, strides.space[0], strides.space[1]})
    run = run_dividing(count, run);
  for (const Index count : multiples) run = run_dividing(count, run);
  return run;
}

}  // namespace

int ImageLayout::channel_run() const {
  return has_contiguous_channels()
             ? widest_run(*this, {image.channels, image.strides.space[2], most_channel_run})
             : 1;
}

int ImageLayout::column_run() const {
  return has_contiguous_columns()
             ? widest_run(*this, {image.space[2], image.strides.channel, most_column_run})
             : 1;
}

Window Correlation::window(int axis, int tile, int block, int run) const {
  Window window = axes[axis];
  window.tile = tile;
  window.block = block;
  window.overhangs = is_gradient() && out.image.space[axis] % tile != 0 ? 1 : 0;
  if (tile % window.upsample == 0)
    window.lead = round_up(pads[axis], run * window.upsample) - pads[axis];
  return window;
}

std::optional<Tiling> Correlation::tiling(const Window (&windows)[3], int channel_tiles,
                                          int images) const {
  Tiling tiling{divisor_of(channel_tiles), {}, {}, 0};
  double count = double(ceil_div(out.image.batch, images)) * (is_gradient() ? 1 : channel_tiles);
  for (int axis = 0; axis < 3; ++axis) {
    tiling.space[axis] = divisor_of(ceil_div(out.image.space[axis], windows[axis].tile));
    tiling.pad[axis] = pads[axis] + windows[axis].lead;
    count *= tiling.space[axis].value;
  }
  if (count > most_tiles) return std::nullopt;
  tiling.count = static_cast<unsigned>(count);
  return tiling;
}

void reverse(Correlation& c) {
  std::swap(c.in, c.out);
  std::swap(c.fan_in, c.fan_out);
  std::swap(c.filter.strides.outer, c.filter.strides.channel);
  for (int axis = 0; axis < 3; ++axis) {
    Window& window = c.axes[axis];
    std::swap(window.stride, window.upsample);
    c.pads[axis] = (window.taps - 1) * window.dilation - c.pads[axis];
    c.filter.origin += (window.taps - 1) * c.filter.strides.space[axis];
    c.filter.strides.space[axis] *= -1;
  }
}

Correlation without_idle_taps(Correlation c) {
  if (c.is_gradient() || !c.has_zero_padding()) return c;
  for (int axis = 0; axis < 3; ++axis) {
    Window& window = c.axes[axis];
    const Index before = c.pads[axis] - Index{c.out.image.space[axis] - 1} * window.stride;
    const Index reach = c.pads[axis] + Index{c.in.image.space[axis] - 1} * window.upsample;
    const Index last = std::clamp<Index>(reach / window.dilation, 0, window.taps - 1);
    const Index first =
        std::min(ceil_div<Index>(std::max<Index>(before, 0), window.dilation), last);
    window.taps = static_cast<int>(last - first + 1);
    c.pads[axis] -= static_cast<int>(first) * window.dilation;
    c.filter.origin += first * c.filter.strides.space[axis];
  }
  return c;
}

CorrelationOffer offer_correlation(const Problem& problem, Index most_weights) {
  if (const auto reason = refusal_to_convolve(problem)) return *reason;
  Geometry g = geometry_of(problem);
  if (!fits_int_positions(g, most_weights)) return "the problem is too large for 32-bit positions";
  const TiledBlock block = tiled_block_of(problem);
  if (!block.prologue_kind.moves_pixels() && block.epilogue_kind.has_addend == 0) flatten_planes(g);
  Correlation c{problem.pass(),
                problem.dtype(),
                problem.options().math,
                block,
                epilogue_of(problem),
                int(g.groups),
                int(g.in_channels),
                int(g.out_channels),
                {},
                {},
                layout_of(g, problem.x(), g.x, g.in_channels, &SpatialAxis::in),
                layout_of(g, problem.y(), g.y, g.out_channels, &SpatialAxis::out),
                {nullptr, g.w_origin, g.w.outer * g.out_channels, g.w},
                problem.w().alignment,
                g.bias_stride};
  for (int axis = 0; axis < 3; ++axis) {
    const SpatialAxis& a = g.axes[axis];
    c.axes[axis] = {int(a.stride), 1, int(a.dilation), int(a.taps)};
    c.pads[axis] = int(a.pad);
  }
  if (problem.pass() == Pass::backward_data) reverse(c);
  c.in.most_channel_run = block.most_in_run;
  c.out.most_channel_run = block.most_out_run;
  if (block.prologue_kind.moves_pixels()) c.in.most_column_run = 1;
  if (block_parts(problem).gather) c.in.dense_bytes = 0;
  return c;
}

bool has_int_strides(const Strides& strides) {
  return std::ranges::all_of(
      std::array{strides.channel, strides.space[0], strides.space[1], strides.space[2]},
      [](Index stride) { return std::in_range<int>(stride); });
}

Divisor divisor_of(Index value) {
  const auto base = static_cast<std::uint64_t>(value);
  const auto shift = static_cast<unsigned>(std::bit_width(base - 1));
  const std::uint64_t excess = (std::uint64_t{1} << shift) - base;
  return {static_cast<unsigned>(base), static_cast<unsigned>((excess << 32U) / base + 1), shift};
}

}  // namespace faltung::cuda
