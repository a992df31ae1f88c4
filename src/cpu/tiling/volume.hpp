// Tensors, and tiles of them in scratch memory, as arrays with six axes.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "cpu/kernels/loops.hpp"

namespace faltung::cpu {

/// `outer_axis` is the batch of an image and the result channel of a filter. Channels count within
/// their group.
enum Axis : std::uint8_t { outer_axis, z_axis, y_axis, x_axis, group_axis, channel_axis };

inline constexpr int axis_count = 6;
inline constexpr std::array spatial_axes{z_axis, y_axis, x_axis};
inline constexpr std::array pixel_axes{outer_axis, z_axis, y_axis, x_axis};

using Coordinates = std::array<Index, axis_count>;

inline constexpr Coordinates all_ones{1, 1, 1, 1, 1, 1};

struct Volume {
  Pointer data;
  Coordinates size;
  Coordinates stride;

  Volume at(const void* address, Index origin = 0) const;
};

/// The positions first + i * step on each axis. They may lie outside the tensor.
struct Window {
  Coordinates first{};
  Coordinates count = all_ones;
  Coordinates step = all_ones;
};

/// What the lanes of a vector run along, which is the fastest axis of a tile.
enum class Lanes : std::uint8_t { channels, groups, pixels };

/// The axes of a tile from the slowest to the fastest. The stride of the one at `padded` is made
/// kind to the cache.
struct Arrangement {
  std::array<Axis, axis_count> order;
  int padded = -1;
};

Arrangement image_arrangement(Lanes lanes);
Arrangement filter_arrangement(Lanes lanes);

Volume make_tile(Pointer data, const Coordinates& size, const Arrangement& arrangement);

/// No smaller tile needs more. It is a double, so that any size can be weighed.
double tile_elements(const Coordinates& size, const Arrangement& arrangement);

inline double pixels_in(const Coordinates& size) {
  double pixels = 1;
  for (const Axis axis : pixel_axes) pixels *= static_cast<double>(size[axis]);
  return pixels;
}

/// Writes every turn of the loops, given from the outermost, to `table`.
std::span<const Offsets> list_offsets(Offsets* table, std::initializer_list<Loop> loops,
                                      Offsets start = {0, 0});

}  // namespace faltung::cpu
