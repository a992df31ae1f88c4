// From a place in a block's padded image to the element of x or x2 that gives its value.
#pragma once

#include "cuda/device/place.cuh"

namespace faltung::cuda {

/// For any strides. No index is negative.
__forceinline__ Index offset_at(const Place& at, const Strides& strides) {
  return unsigned(at.image) * strides.outer + unsigned(at.channel) * strides.channel +
         unsigned(at.space[0]) * strides.space[0] + unsigned(at.space[1]) * strides.space[1] +
         unsigned(at.space[2]) * strides.space[2];
}

/// `image` has the sizes after the join and the upsampling. Clears `present` for a zero.
template <class Element, PrologueKind Kind>
__forceinline__ const Element* gathered_address(const Image& image,
                                                const PrologueArguments& arguments, Place at,
                                                bool& present) {
  unroll<3>([&]<int Axis> {
    constexpr auto mode = static_cast<PaddingMode>(Kind.padding_mode);
    constexpr unsigned repeats = Kind.upsample[Axis];
    const int position = padded_source(mode, at.space[Axis], image.space[Axis]);
    present &= is_inside(position, image.space[Axis]);
    at.space[Axis] = static_cast<int>(unsigned(position) / repeats);
  });
  constexpr int axis = Kind.join_axis;
  const Element* const first =
      static_cast<const Element*>(image.data) + offset_at(at, image.strides);
  if constexpr (axis == no_join) {
    return first;
  } else {
    int& joined = axis == channel_join ? at.channel : at.space[axis % 3];
    joined -= arguments.first_size;
    const auto* const second = static_cast<const Element*>(arguments.second);
    return joined < 0 ? first : second + offset_at(at, arguments.second_strides);
  }
}

}  // namespace faltung::cuda
