// A problem as kernels want it: always three spatial axes, in plain integers. GPU kernels take
// these structs as arguments, so this header uses no library.
#pragma once

#include "faltung/activation.hpp"
#include "faltung/block.hpp"

namespace faltung {

class Problem;

using Index = long long;

/// Output `o` and tap `t` meet input `o * stride + t * dilation - pad`.
struct SpatialAxis {
  Index in = 1;
  Index out = 1;
  Index taps = 1;
  Index stride = 1;
  Index dilation = 1;
  Index pad = 0;
};

/// In elements. `outer` is the batch of an image and the output channel of a filter.
struct Strides {
  Index outer = 0;
  Index channel = 0;
  Index space[3] = {};
};

struct Geometry {
  Index batch = 0;
  Index groups = 1;
  Index in_channels = 0;   // Per group.
  Index out_channels = 0;  // Per group.
  /// Depth, height, width. A 1-D or 2-D problem has leading axes of size 1. The inputs are those of
  /// the image, after any join and upsampling.
  SpatialAxis axes[3];
  Strides x;
  Strides w;
  Strides y;
  /// The offset of tap zero. A flipped filter starts at its far end and has negated strides.
  Index w_origin = 0;
  Index bias_stride = 0;
};

/// The scalar part of out = activation(alpha * result + beta * out + bias).
struct Epilogue {
  double alpha = 1;
  double beta = 0;
  Activation activation = Activation::none;
  double slope = default_slope;
};

/// Where a position in the padding takes its value from. For zeros, and further out than the mode
/// reaches, the result is still outside the image.
template <class Int>
constexpr Int padded_source(PaddingMode mode, Int at, Int size) {
  if (mode == PaddingMode::zeros || (at >= 0 && at < size)) return at;
  if (mode == PaddingMode::reflect) return at < 0 ? -at : 2 * size - 2 - at;
  if (mode == PaddingMode::replicate) return at < 0 ? 0 : size - 1;
  return at < 0 ? at + size : at - size;
}

/// Besides the three spatial axes.
inline constexpr int no_join = -1;
inline constexpr int channel_join = 3;

/// How the positions of an image lead to those of x and x2.
struct Gathering {
  PaddingMode padding_mode = PaddingMode::zeros;
  int upsample[3] = {1, 1, 1};
  int join_axis = no_join;
  /// Of x, on that axis.
  Index first_size = 0;
  Strides second;
};

Gathering gathering_of(const Problem& problem);
Geometry geometry_of(const Problem& problem);
Epilogue epilogue_of(const Problem& problem);

}  // namespace faltung
