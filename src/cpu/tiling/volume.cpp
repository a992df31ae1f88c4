#include "cpu/tiling/volume.hpp"

#include <algorithm>
#include <ranges>

namespace faltung::cpu {
namespace {

// A shorter pitch reaches enough sets of the cache as it is.
constexpr Index least_padded_elements = 64;
// Two cache lines of floats.
constexpr double most_padding = 32;

}  // namespace

Volume Volume::at(const void* address, Index origin) const {
  // Only the volume of an output is written through.
  const Pointer start{static_cast<std::byte*>(const_cast<void*>(address)), data.element_bytes};
  return {start + origin, size, stride};
}

Arrangement image_arrangement(Lanes lanes) {
  if (lanes == Lanes::pixels)
    return {{group_axis, channel_axis, outer_axis, z_axis, y_axis, x_axis}, 1};
  if (lanes == Lanes::groups)
    return {{outer_axis, z_axis, y_axis, x_axis, channel_axis, group_axis}, 3};
  return {{outer_axis, z_axis, y_axis, x_axis, group_axis, channel_axis}, 3};
}

Arrangement filter_arrangement(Lanes lanes) {
  if (lanes == Lanes::groups)
    return {{channel_axis, z_axis, y_axis, x_axis, outer_axis, group_axis}};
  return {{group_axis, channel_axis, z_axis, y_axis, x_axis, outer_axis}};
}

Volume make_tile(Pointer data, const Coordinates& size, const Arrangement& arrangement) {
  Volume tile{data, size, {}};
  Index stride = 1;
  for (int place = axis_count - 1; place >= 0; --place) {
    if (place == arrangement.padded && stride >= least_padded_elements) {
      stride = pitch_bytes(stride * data.element_bytes) / data.element_bytes;
    }
    tile.stride[arrangement.order[place]] = stride;
    stride *= size[arrangement.order[place]];
  }
  return tile;
}

double tile_elements(const Coordinates& size, const Arrangement& arrangement) {
  double elements = 1;
  for (int place = axis_count - 1; place >= 0; --place) {
    if (place == arrangement.padded && elements >= least_padded_elements) elements += most_padding;
    elements *= static_cast<double>(size[arrangement.order[place]]);
  }
  return elements;
}

std::span<const Offsets> list_offsets(Offsets* table, std::initializer_list<Loop> loops,
                                      Offsets start) {
  if (std::ranges::count(loops, 0, &Loop::count) > 0) return {};
  table[0] = start;
  Index listed = 1;
  for (const Loop& loop : loops | std::views::reverse) {
    for (Index turn = 1; turn < loop.count; ++turn) {
      Offsets* const copy = table + turn * listed;
      const Offsets shift{turn * loop.from, turn * loop.to};
      for (Index at = 0; at < listed; ++at) {
        copy[at] = {table[at].from + shift.from, table[at].to + shift.to};
      }
    }
    listed *= loop.count;
  }
  return {table, static_cast<std::size_t>(listed)};
}

}  // namespace faltung::cpu
