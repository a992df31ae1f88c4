// Chooses how the depthwise kernel splits its work, by counting instructions and registers.
#pragma once

#include <array>
#include <vector>

#include "faltung/problem.hpp"
#include "problem/geometry.hpp"

namespace faltung::cuda {

/// One spatial axis as the kernel sees it in either pass: output `o` and tap `t` meet position
/// `o * stride + t * dilation - pad` of the input, spread out by `upsample`.
struct DepthwiseAxis {
  Index in;
  Index out;
  Index taps;
  Index stride;
  Index upsample;
  Index dilation;
  Index pad;
};

struct DepthwiseShape {
  Index batch;
  Index channels;
  std::array<DepthwiseAxis, 3> axes;
  /// The most channels that the tensors' alignment lets a thread move at once.
  Index widest_vector;
  Index element_bytes;
};

struct AxisTiling {
  Index tile = 1;
  Index block = 1;
};

struct DepthwiseTiling {
  Index vector;
  std::array<AxisTiling, 3> axes;
  Index resident_blocks;
};

inline constexpr int depthwise_threads = 128;

DepthwiseShape depthwise_shape_of(const Problem& problem);

/// The output at which the first tile starts: 0, or just below so that tiles start on an input.
Index first_output(const DepthwiseAxis& axis, const AxisTiling& tiling);
Index count_tiles(const DepthwiseAxis& axis, const AxisTiling& tiling);
Index count_threads(const DepthwiseShape& shape, const DepthwiseTiling& tiling);

/// All that can run, the most promising first.
std::vector<DepthwiseTiling> rank_tilings(const DepthwiseShape& shape, int multiprocessors);

}  // namespace faltung::cuda
