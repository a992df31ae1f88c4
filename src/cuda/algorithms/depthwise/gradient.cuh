// The filter gradient for groups of one or a few channels. A thread keeps the sums of one block of
// taps for its channels in registers, while it walks over many tiles of dy. The sum of dy itself,
// which is the bias gradient, comes along for one addition an element.
#pragma once

#include "cuda/algorithms/depthwise/row.cuh"
#include "cuda/device/partials.cuh"

namespace faltung::cuda {

template <class Element, DepthwiseShape Shape>
struct DepthwiseGradient {
  static constexpr int channels = Shape.out.channels;
  static constexpr int rows = Shape.axes[1].tile;
  static constexpr int columns = Shape.axes[2].tile;
  static constexpr int taps = Shape.axes[1].block * Shape.axes[2].block;
  using Inputs = Row<Element, Shape.in, Shape.axes[2].first_input(), Shape.axes[2].inputs()>;
  using Outputs = Row<Element, Shape.out, 0, columns>;

  __forceinline__ void add_tile(const GradientArguments& arguments, const Place& in,
                                const Place& out) {
    constexpr Window height = Shape.axes[1];
    const Element* dy = address_of<Element>(arguments.dy, out);
    const Element* x = address_of<Element>(arguments.x, in);
    const bool has_plane = is_inside(in.space[0], arguments.x.space[0]);
    const Remainder<Shape> left(arguments.dy, out);
    const RowPrologue<Element, Shape> prologue(arguments.prologue, in);
    Outputs outputs[rows];
#pragma unroll
    for (int row = 0; row < height.inputs(); ++row) {
      const bool has_row = has_plane && is_inside(in.space[1] + row, arguments.x.space[1]);
      auto inputs = Inputs::load(arguments.x, down(arguments.x, x, row), in.space[2], has_row);
      prologue.apply(inputs, arguments.x, in.space[2], has_row);
#pragma unroll
      for (int out_row = 0; out_row < rows; ++out_row) {
        const int tap_row = height.tap_for(row, out_row);
        if (tap_row == 0) outputs[out_row] = load_row<Outputs>(arguments.dy, dy, out, out_row);
        if (tap_row >= 0) add_row(inputs, outputs[out_row], tap_row, left, out_row);
      }
    }
  }

  __forceinline__ void add_row(const Inputs& inputs, const Outputs& outputs, int tap_row,
                               const Remainder<Shape>& left, int row) {
    constexpr Window width = Shape.axes[2];
#pragma unroll
    for (int i = 0; i < columns * channels; ++i) {
      const int column = i / channels;
      const int c = i % channels;
      const auto output = outputs.at[column].at[c];
      if (tap_row == 0) sums[channels * taps + c] += output;
      // The columns of an aligned run are all there or all missing.
      constexpr int run = Shape.is_planar() ? Shape.out.columns : 1;
      const bool is_term = left.has({0, 0, {0, row, column / run * run}});
#pragma unroll
      for (int tap = 0; tap < width.block; ++tap) {
        auto& sum = sums[c * taps + tap_row * width.block + tap];
        sum = is_term ? sum + inputs.at[width.position(column, tap)].at[c] * output : sum;
      }
    }
  }

  /// By channel and tap, then the biases.
  ComputeType<Element> sums[channels * (taps + 1)] = {};
};

template <class Element, DepthwiseShape Shape>
void depthwise_gradient(const GradientArguments& arguments) {
  using Gradient = DepthwiseGradient<Element, Shape>;
  constexpr DepthwiseShape shape = Shape;
  constexpr Window height = Shape.axes[1];
  constexpr Window width = Shape.axes[2];
  if (is_closed(arguments.gate)) return;
  const Tiling& tiling = arguments.tiling;
  const Partials& partials = arguments.partials;
  const int lanes = shape.is_planar() ? 1 : static_cast<int>(arguments.lanes.value);

  unsigned partial = blockIdx.x;
  unsigned job = take(partial, arguments.jobs);
  const bool sums_bias = job == 0 && partials.biases != nullptr;
  const int first_vector = take(partial, tiling.channels) * lanes;
  int first_taps[3];
  first_taps[2] = take(job, width.taps / width.block) * width.block;
  first_taps[1] = take(job, height.taps / height.block) * height.block;
  first_taps[0] = take(job, shape.axes[0].taps);
  const int in_channel = static_cast<int>(job);

  unsigned worker = threadIdx.x;
  const int channel =
      (first_vector + (shape.is_planar() ? 0 : take(worker, arguments.lanes))) * Gradient::channels;
  const unsigned workers = depthwise_threads / lanes;
  const bool has_work = worker < workers && channel < arguments.dy.channels;
  Gradient gradient;
#pragma unroll 1
  for (unsigned tile = has_work ? partial * workers + worker : tiling.count; tile < tiling.count;
       tile += partials.count * workers) {
    unsigned rest = tile;
    Place out = take_space<Shape>(rest, tiling);
    out.image = static_cast<int>(rest);
    out.channel = channel;
    Place in = inputs_under<Shape>(out, tiling);
    in.channel = channel / shape.in.fan_out * shape.in.fan_in + in_channel;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      in.space[axis] += first_taps[axis] * shape.axes[axis].dilation;
    gradient.add_tile(arguments, in, out);
  }

  constexpr int weights = Gradient::channels * Gradient::taps;
  constexpr int fan_out = shape.in.fan_out;
  add_over_workers<depthwise_threads, Shape.is_planar()>(
      gradient.sums, lanes, [&](int lane, int index, auto sum) {
        constexpr Window rows = Shape.axes[1];
        constexpr Window columns = Shape.axes[2];
        const int k = (first_vector + lane) * Gradient::channels +
                      (index < weights ? index / Gradient::taps : index - weights);
        if (k >= arguments.dy.channels) return;
        if (index < weights) {
          const int row =
              first_taps[0] * rows.taps + first_taps[1] + index % Gradient::taps / columns.block;
          const int tap = row * columns.taps + first_taps[2] + index % columns.block;
          write_partial<Element>(
              partials, int(partial), partials.weights.data,
              offset_of_weight<Shape>(partials.weights, k / fan_out, k % fan_out, in_channel, tap),
              sum);
        } else if (sums_bias) {
          write_partial<Element>(partials, int(partial), partials.biases, k * partials.bias_stride,
                                 sum);
        }
      });
}

}  // namespace faltung::cuda
