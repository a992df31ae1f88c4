// The kernels of a tiled plan, and what its choice of lanes means for them.
#pragma once

#include "cpu/kernels/magnitudes.hpp"
#include "cpu/kernels/multiply.hpp"
#include "cpu/tiling/correlation.hpp"
#include "problem/checked.hpp"

namespace faltung::cpu {

/// Narrow groups do little arithmetic for each byte, so long runs of memory can be worth more to
/// them than tiles that stay in a core's own cache. A `large` config has this many times the room.
inline constexpr Index large_tile_factor = 4;

/// With lanes along the groups, a vector's worth of groups is treated as one, a bundle.
class Toolkit {
 public:
  Toolkit(DType dtype, Lanes lanes, double cache_bytes)
      : Toolkit(dtype, dtype, lanes, cache_bytes) {}
  /// With f64 for `arithmetic`, it computes in that whatever the tensors' type.
  Toolkit(DType dtype, DType arithmetic, Lanes lanes, double cache_bytes)
      : lanes(lanes),
        cache_bytes(cache_bytes),
        real_bytes(real_bytes_of(arithmetic)),
        packer(dtype, arithmetic),
        magnitudes(magnitude_kernels(arithmetic)),
        products_(multiply_kernels(arithmetic)) {}

  Index vector() const { return products_.lanes; }
  Index bundle() const { return lanes == Lanes::groups ? vector() : 1; }
  /// The result channels in one vector.
  Index channels_per_vector() const { return lanes == Lanes::channels ? vector() : 1; }
  Index pixels_per_vector() const { return lanes == Lanes::pixels ? vector() : 1; }

  /// For a task's tiles. The filters of narrow groups are small, and leave them more of the cache.
  double tile_bytes() const { return (lanes == Lanes::groups ? 1.5 : 1) * cache_bytes; }
  /// For a task's spectra, which are streamed and so may spill into the cache that cores share.
  double spectrum_bytes() const { return std::min(16 * cache_bytes, double(4 << 20)); }

  /// For one task. A cache line of them is reused best, and all of them are read fastest.
  Index most_groups(bool is_wide) const { return is_wide ? 0 : line_bytes / real_bytes; }

  /// How many result channels of a filter are packed together, to suit the register tile.
  Index strip_for(Index channels) const {
    const Index vectors = ceil_div(channels, channels_per_vector());
    if (lanes == Lanes::pixels) return std::min<Index>(vectors, 6);
    return (vectors <= 3 ? vectors : products_.tile_vectors) * channels_per_vector();
  }

  void multiply(const Multiplication& job) const {
    (lanes == Lanes::groups ? products_.lanewise : products_.broadcasting)(job);
  }

  /// Rounds the channels and groups of a tile up to whole vectors.
  Coordinates in_vectors(Coordinates size, Axis channels) const {
    size[channels] = round_up(size[channels], channels_per_vector());
    size[group_axis] = round_up(size[group_axis], bundle());
    return size;
  }

  /// The first plane of a tile in image_arrangement(lanes), with whole vectors.
  Pixels pixels_of(const Volume& tile) const {
    const Index together = channels_per_vector();
    return {tile.data,
            {tile.size[y_axis], tile.stride[y_axis]},
            {tile.size[x_axis], tile.stride[x_axis]},
            {tile.size[channel_axis] / together, together * tile.stride[channel_axis]}};
  }

  Lanes lanes;
  /// What one task can count on.
  double cache_bytes;
  Index real_bytes;
  TilePacker packer;
  MagnitudeKernels magnitudes;

 private:
  MultiplyKernels products_;
};

}  // namespace faltung::cpu
