// A pass as our tiled kernels see it. Backward-data is a forward pass from dy to dx, with the
// filter reversed and zeros between the inputs; the filter gradient has the forward pass's
// geometry.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>

#include "cuda/device/arguments.hpp"
#include "cuda/device/window.hpp"
#include "cuda/tiling/block.hpp"
#include "faltung/problem.hpp"
#include "problem/geometry.hpp"

namespace faltung::cuda {

/// Positions are ints in the kernels, and sums of a few of them must not overflow.
inline constexpr Index most_position = Index{1} << 28;

/// The additions in a row, under Correlation::needs_short_chains.
inline constexpr int most_chain = 256;

/// An image without its address.
struct ImageLayout {
  Image image;
  int element_bytes;
  int alignment;
  /// 0 unless it is packed.
  Index dense_bytes = 0;
  /// What a block leaves of the runs.
  int most_channel_run = 16;
  int most_column_run = 16;

  bool has_contiguous_channels() const { return image.channels > 1 && image.strides.channel == 1; }
  bool has_contiguous_columns() const { return image.space[2] == 1 || image.strides.space[2] == 1; }
  /// The most elements that one aligned access can move, wholly inside the image or outside it.
  int channel_run() const;
  int column_run() const;
};

struct Correlation {
  Pass pass;
  DType dtype;
  MathPolicy math;
  TiledBlock block;
  Epilogue epilogue;
  int groups;
  /// Per group.
  int fan_in;
  int fan_out;
  /// With a block and a tile of 1.
  std::array<Window, 3> axes;
  std::array<int, 3> pads;
  ImageLayout in;
  ImageLayout out;
  Filter filter;
  int filter_alignment;
  Index bias_stride;

  bool is_gradient() const { return pass == Pass::backward_filter; }
  int element_bytes() const { return in.element_bytes; }
  int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  /// Equal terms all round one way, and in f32 a long chain of them would leave the bound.
  bool needs_short_chains() const { return dtype == DType::f32 && !math.allow_tf32; }
  bool has_zero_padding() const { return block.prologue_kind.padding_mode == 0; }
  EpilogueKind epilogue_kind() const { return block.epilogue_kind; }
  /// Tiles start at a multiple of `run` inputs, which `tile` must allow.
  Window window(int axis, int tile, int block, int run = 1) const;
  /// Nothing if there are too many tiles. A gradient's count leaves the channel tiles out.
  std::optional<Tiling> tiling(const Window (&windows)[3], int channel_tiles, int images = 1) const;
};

/// Turns a correlation from x to y into the one from dy to dx.
void reverse(Correlation& c);

/// Drops the outer taps that meet only padding, as a wide dilation on a small image has. A gradient
/// keeps them, since it has to write their zeros.
Correlation without_idle_taps(Correlation c);

/// A correlation, or the reason that the problem has none.
using CorrelationOffer = std::variant<Correlation, std::string>;

CorrelationOffer offer_correlation(const Problem& problem, Index most_weights = most_position);

inline bool is_pointwise(const SpatialAxis& axis) {
  return axis.taps == 1 && axis.stride == 1 && axis.pad == 0 && axis.in == axis.out;
}

/// All but that of the batch must be.
bool has_int_strides(const Strides& strides);

Divisor divisor_of(Index value);

/// The largest power of two up to `most` that divides `count`.
inline int run_dividing(Index count, int most) {
  while (count % most != 0) most /= 2;
  return most;
}

}  // namespace faltung::cuda
