// Where the pixels and channels of the grouped kernels' products lie in their shared tiles.
#pragma once

#include "cuda/algorithms/grouped/shape.hpp"
#include "cuda/device/stage.cuh"

namespace faltung::cuda {

/// Pixels count within one phase. This is the place of the first phase's output.
template <GroupedShape Shape>
__forceinline__ Place place_of_pixel(unsigned number) {
  constexpr GroupedShape shape = Shape;
  Place at;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    const int upsample = shape.axes[axis].upsample;
    at.space[axis] = take_small(number, shape.axes[axis].tile / upsample) * upsample;
  }
  at.image = static_cast<int>(number);
  return at;
}

template <GroupedShape Shape>
__forceinline__ int outputs_of_pixel(int number) {
  return offset_in_smem<Shape.stage.out>(place_of_pixel<Shape>(number));
}

template <GroupedShape Shape>
__forceinline__ int inputs_of_pixel(int number) {
  constexpr GroupedShape shape = Shape;
  Place at = place_of_pixel<Shape>(number);
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    at.space[axis] = at.space[axis] / shape.axes[axis].upsample * shape.axes[axis].stride;
  return offset_in_smem<Shape.stage.in>(at);
}

template <GroupedShape Shape>
__forceinline__ ChannelRanges channels_of_bundles(int first) {
  constexpr GroupedShape shape = Shape;
  constexpr int ins = shape.merged * shape.fan_in;
  constexpr int outs = shape.merged * shape.fan_out;
  return {first * ins, shape.bundles * ins, first * outs, shape.bundles * outs};
}

/// The offset of the weight between two channels of a bundle. False if they are not of one group.
template <GroupedShape Shape>
__forceinline__ bool find_weight(const Filter& filter, int groups, int bundle, int out, int in,
                                 int tap, Index& offset) {
  constexpr GroupedShape shape = Shape;
  const int member = out / shape.fan_out;
  const int group = bundle * shape.merged + member;
  offset = offset_of_weight<Shape>(filter, group, out % shape.fan_out, in % shape.fan_in, tap);
  return member == in / shape.fan_in && member < shape.merged && group < groups;
}

}  // namespace faltung::cuda
