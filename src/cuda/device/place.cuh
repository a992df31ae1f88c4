// Indices: from the number of a thread or a block to its place in an image, and loops over
// constants.
#pragma once

#include "cuda/device/access.cuh"
#include "cuda/device/arguments.hpp"
#include "cuda/device/window.hpp"

namespace faltung::cuda {

/// Calls `body.operator()<I>()` for each I in [First, End).
template <int End, int First = 0, class Body>
__forceinline__ void unroll(const Body& body) {
  if constexpr (First < End) {
    body.template operator()<First>();
    unroll<End, First + 1>(body);
  }
}

/// Splits the lowest digit off `rest`.
__forceinline__ int take(unsigned& rest, const Divisor& base) {
  const unsigned quotient = (__umulhi(rest, base.multiplier) + rest) >> base.shift;
  const unsigned digit = rest - quotient * base.value;
  rest = quotient;
  return static_cast<int>(digit);
}

__forceinline__ int take(unsigned& rest, unsigned base) {
  const unsigned digit = rest % base;
  rest /= base;
  return static_cast<int>(digit);
}

/// For a constant base, where rest * base is below 2^32. The compiler's own division is longer.
__forceinline__ int take_small(unsigned& rest, unsigned base) {
  if ((base & (base - 1)) == 0) return take(rest, base);
  const auto quotient = static_cast<unsigned>((0xffffffffULL / base + 1) * rest >> 32U);
  const unsigned digit = rest - quotient * base;
  rest = quotient;
  return static_cast<int>(digit);
}

__forceinline__ bool is_inside(int index, int size) { return unsigned(index) < unsigned(size); }

struct Place {
  int image = 0;
  int channel = 0;
  int space[3] = {};
};

/// In one instruction, for any stride of an image but its batch's: the host has checked that those
/// fit an int.
__forceinline__ Index wide_product(int index, Index stride) { return Index{index} * int(stride); }

template <class Element>
__forceinline__ Element* address_of(const Image& image, const Place& at) {
  const Strides& strides = image.strides;
  Index offset = unsigned(at.image) * strides.outer + wide_product(at.channel, strides.channel);
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) offset += wide_product(at.space[axis], strides.space[axis]);
  return static_cast<Element*>(const_cast<void*>(image.data)) + offset;
}

__forceinline__ void look_ahead(const SweepArguments& arguments) {
  const auto& [bytes, distance, end] = arguments.lookahead;
  const Index offset = distance + Index{blockIdx.x} * bytes;
  if (threadIdx.x == 0 && offset + bytes <= end)
    prefetch(static_cast<const char*>(arguments.in.data) + offset, bytes);
}

/// Takes a tile's place in space off its number, and gives it the place of its first output.
template <auto Shape>
__forceinline__ Place take_space(unsigned& rest, const Tiling& tiling) {
  Place at;
  unroll<3>([&]<int Step> {
    constexpr int axis = 2 - Step;
    constexpr int tile = Shape.axes[axis].tile;
    at.space[axis] = take(rest, tiling.space[axis]) * tile;
  });
  return at;
}

/// How much of dy is left on each axis, from the first output of a tile on. The zeros past its end
/// are no terms of a gradient's sums, and must not meet a NaN or an infinity in x.
template <auto Shape>
struct Remainder {
  __forceinline__ Remainder(const Image& dy, const Place& corner) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) space[axis] = dy.space[axis] - corner.space[axis];
  }

  /// For a place in the tile.
  __forceinline__ bool has(const Place& at) const {
    bool is_present = true;
    unroll<3>([&]<int Axis> {
      if constexpr (Shape.axes[Axis].overhangs != 0) is_present &= at.space[Axis] < space[Axis];
    });
    return is_present;
  }

  int space[3];
};

/// The place of a pixel in a tile, counted along its rows.
template <auto Shape>
__forceinline__ Place place_in_tile(unsigned pixel) {
  Place at;
  unroll<3>([&]<int Step> {
    constexpr int tile = Shape.axes[2 - Step].tile;
    at.space[2 - Step] = take_small(pixel, tile);
  });
  at.image = static_cast<int>(pixel);
  return at;
}

/// The first input under the tile at `out`, on an axis whose tiles start on an input.
template <auto Shape>
__forceinline__ Place inputs_under(const Place& out, const Tiling& tiling) {
  Place in = out;
  unroll<3>([&]<int Axis> {
    constexpr Window window = Shape.axes[Axis];
    in.space[Axis] = (out.space[Axis] * window.stride - tiling.pad[Axis]) / window.upsample;
  });
  return in;
}

/// Taps count along rows first.
template <auto Shape>
__forceinline__ Index offset_of_weight(const Filter& filter, int group, int out, int in,
                                       unsigned tap) {
  constexpr unsigned width = Shape.axes[2].taps;
  constexpr unsigned height = Shape.axes[1].taps;
  const Strides& strides = filter.strides;
  return filter.origin + group * filter.group_stride + out * strides.outer + in * strides.channel +
         tap / width / height * strides.space[0] + tap / width % height * strides.space[1] +
         tap % width * strides.space[2];
}

}  // namespace faltung::cuda
