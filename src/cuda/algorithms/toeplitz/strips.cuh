// Where the rows of the Toeplitz kernels' products lie in their shared tiles.
#pragma once

#include "cuda/algorithms/toeplitz/shape.hpp"
#include "cuda/device/stage.cuh"

namespace faltung::cuda {

/// Strips count down the image first, since its rows lie in different banks.
template <ToeplitzShape Shape>
__forceinline__ Place place_of_strip(unsigned number) {
  constexpr ToeplitzShape shape = Shape;
  Place at;
  at.space[1] = take_small(number, shape.axes[1].tile);
  at.space[2] = take_small(number, shape.axes[2].tile / shape.strip) * shape.strip;
  at.space[0] = take_small(number, shape.axes[0].tile);
  at.image = static_cast<int>(number);
  return at;
}

template <ToeplitzShape Shape>
__forceinline__ int outputs_of_strip(int number) {
  return offset_in_smem<Shape.stage.out>(place_of_strip<Shape>(number));
}

template <ToeplitzShape Shape>
__forceinline__ int inputs_of_strip(int number) {
  constexpr ToeplitzShape shape = Shape;
  Place at = place_of_strip<Shape>(number);
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) at.space[axis] *= shape.axes[axis].stride;
  return offset_in_smem<Shape.stage.in>(at);
}

/// How far a row of the filter moves a strip's inputs.
template <ToeplitzShape Shape>
__forceinline__ int offset_of_filter_row(unsigned row) {
  constexpr ToeplitzShape shape = Shape;
  const int height = take_small(row, shape.axes[1].taps) * shape.axes[1].dilation;
  return offset_in_smem<Shape.stage.in>({0, 0, {int(row) * shape.axes[0].dilation, height, 0}});
}

}  // namespace faltung::cuda
