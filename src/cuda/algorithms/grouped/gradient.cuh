// The filter gradient of narrow groups on the tensor cores. The products sum over pixels. Their
// rows are input channels under a tap, and their columns output channels.
#pragma once

#include "cuda/algorithms/grouped/pixels.cuh"
#include "cuda/device/partials.cuh"

namespace faltung::cuda {

/// One warp's sums. Its rows come in eights, each 8 input channels under one tap.
template <class Element, GroupedShape Shape>
struct GroupedGradient {
  static constexpr int row_tiles = Shape.row_tiles;
  static constexpr int column_tiles = Shape.column_tiles;
  static constexpr int taps = Shape.taps();
  static constexpr int eights = Shape.eights();

  static __forceinline__ int offset_of_eight(int eight) {
    constexpr GroupedShape shape = Shape;
    unsigned rest = smaller(eight, eights - 1);
    Place at;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis)
      at.space[axis] = shape.axes[axis].position(0, take(rest, shape.axes[axis].taps));
    at.channel = static_cast<int>(rest) * 8;
    return offset_in_smem<Shape.stage.in>(at);
  }

  __forceinline__ void add_pixels(const Element* x, const Element* dy, int first_pixel,
                                  const Remainder<Shape>& left, bool sums_bias) {
    const auto output_at = [&](int k) { return dy + outputs_of_pixel<Shape>(first_pixel + k); };
    Turned<Element, true> inputs(
        [&](int k) { return x + inputs_of_pixel<Shape>(first_pixel + k); });
    inputs.blank([&](int k) { return left.has(place_of_pixel<Shape>(first_pixel + k)); },
                 output_at);
    const Turned<Element, false> outputs(output_at);
    Words<unsigned, 4> b[parts_of(column_tiles, 2)];
#pragma unroll
    for (int column = 0; column < column_tiles; column += 2)
      b[column / 2] = outputs.load(8 * column, 8 * smaller(column + 1, column_tiles - 1));
    const auto add = [&](const Words<unsigned, 4>& a, float (&row_sums)[column_tiles][4]) {
#pragma unroll
      for (int column = 0; column < column_tiles; ++column)
        multiply<Element, 2>(row_sums[column], a.at, b[column / 2].at + column % 2 * 2);
    };
#pragma unroll
    for (int row = 0; row < row_tiles; ++row) {
      const int eight = first_eight + 2 * row;
      add(inputs.load(offset_of_eight(eight), offset_of_eight(eight + 1)), sums[row]);
    }
    if (sums_bias) add(ones<Element>(), biases);
  }

  /// `first_out` is the warp's first column in its bundle.
  __forceinline__ void leave(const GradientArguments& arguments, int partial, int bundle,
                             int first_out, bool sums_bias) const {
    constexpr GroupedShape shape = Shape;
    const Partials& partials = arguments.partials;
    const int lane = lane_number();
#pragma unroll
    for (int i = 0; i < 2 * column_tiles; ++i) {
      const int out = first_out + i / 2 * 8 + lane % 4 * 2 + i % 2;
#pragma unroll
      for (int row = 0; row < 2 * row_tiles; ++row) {
        const int eight = first_eight + row;
        Index offset = 0;
        if (find_weight<Shape>(partials.weights, arguments.groups, bundle, out,
                               eight / taps * 8 + lane / 4, eight % taps, offset)) {
          write_partial<Element>(partials, partial, partials.weights.data, offset,
                                 sums[row / 2][i / 2][row % 2 * 2 + i % 2]);
        }
      }
      const int channel = bundle * shape.merged * shape.fan_out + out;
      if (sums_bias && lane < 4 && out < shape.merged * shape.fan_out &&
          channel < arguments.dy.channels) {
        write_partial<Element>(partials, partial, partials.biases, channel * partials.bias_stride,
                               biases[i / 2][i % 2]);
      }
    }
  }

  int first_eight;
  float sums[row_tiles][column_tiles][4] = {};
  float biases[column_tiles][4] = {};
};

template <class Element, GroupedShape Shape>
void grouped_gradient(const GradientArguments& arguments) {
  constexpr GroupedShape shape = Shape;
  constexpr int k_slices = shape.stage.warps / shape.row_warps;
  unsigned split = blockIdx.x;
  unsigned k_slice = threadIdx.x / warp_size;
  unsigned job = take(split, arguments.jobs) * shape.row_warps;
  job += take(k_slice, shape.row_warps);
  const int first_bundle = take(split, arguments.tiling.channels) * shape.bundles;
  const bool has_job = job < shape.jobs();
  GroupedGradient<Element, Shape> gradient{take(job, shape.row_blocks()) * 2 * shape.row_tiles};
  const int first_out = take(job, shape.column_blocks()) * 8 * shape.column_tiles;
  const auto bundle = static_cast<int>(job);
  const bool sums_bias = arguments.partials.biases != nullptr && gradient.first_eight == 0;
  const int x_offset = bundle * shape.ins();
  const int dy_offset = bundle * shape.outs() + first_out;

  sum_tiles<Element, Shape>(arguments, split, arguments.partials.count / k_slices,
                            channels_of_bundles<Shape>(first_bundle),
                            [&](const Element* x, const Element* dy, const Place& corner) {
                              constexpr int pixels = Shape.pixels();
                              constexpr int depth = 2 * chunk_length<Element>;
                              if (!has_job) return;
#pragma unroll 2
                              for (int first = static_cast<int>(k_slice) * depth; first < pixels;
                                   first += k_slices * depth)
                                gradient.add_pixels(x + x_offset, dy + dy_offset, first,
                                                    {arguments.dy, corner}, sums_bias);
                            });
  if (has_job) {
    gradient.leave(arguments, static_cast<int>(split * k_slices + k_slice), first_bundle + bundle,
                   first_out, sums_bias);
  }
}

}  // namespace faltung::cuda
