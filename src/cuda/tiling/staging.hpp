// What the hosts of the tensor-core kernels share: the choice of tiles, their layout
// in shared memory, and the cost of moving those.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "cuda/device/shared_tile.hpp"
#include "cuda/tiling/correlation.hpp"
#include "cuda/tiling/cost_estimate.hpp"

namespace faltung::cuda {

inline constexpr int most_warps = 16;

/// Why the tensor cores cannot take the problem, or nothing.
std::string tensor_core_refusal(const Correlation& correlation, const GpuLimits& limits);

/// Whether the epilogue can run on that many such tiles side by side.
bool can_finish(const Correlation& correlation, const SharedTile& out, int tiles);

/// Images, depth, height and width.
using Extents = std::array<int, 4>;

/// Tiles of `least` to `most` pixels that cover the output with little waste. Their widths are
/// multiples of `width_step`.
std::vector<Extents> tiles_for(const Correlation& correlation, int width_step, int least, int most);

/// Whether the inputs under a tile are few enough to be counted in ints.
bool is_modest(const Correlation& correlation, const Extents& tile);

struct TileRequest {
  Extents extents;
  int channels;
  /// Every shared tile starts and ends at a multiple of these.
  int channel_step;
  int column_step;
  /// Channels, or else columns, are contiguous in shared memory.
  bool holds_pixels;
  /// In elements. A pixel or a row takes an odd number of these, which spreads them over the banks.
  int bank_step;
};

/// The columns that a unit of such a shared tile takes.
int column_run_of(const ImageLayout& layout, bool holds_pixels, int column_step);

/// False if it is far too large, or its offsets in the image do not fit an int.
bool can_move(const ImageLayout& layout, const SharedTile& smem);

/// Nothing unless it can move.
std::optional<SharedTile> lay_out_tile(const ImageLayout& layout, const TileRequest& request);

/// For each of the warps that load or store a shared tile.
Cost moving_cost(const ImageLayout& layout, const SharedTile& smem, int threads, bool loads);

/// For each warp, to load both shared tiles, or for a sweep to load one and store the other.
Cost staging_cost(const Correlation& correlation, const Stage& stage);

}  // namespace faltung::cuda
