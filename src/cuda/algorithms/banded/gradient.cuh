// The filter gradient of a depthwise layer with channels last, on the tensor cores. A product pairs
// each input under a strip with each of its outputs and sums over the strips, so a tap's gradient
// is the sum along a diagonal. A row of inputs meets as many rows of dy as the filter has.
#pragma once

#include "cuda/algorithms/banded/rows.cuh"
#include "cuda/device/partials.cuh"

namespace faltung::cuda {

template <class Element, BandedShape Shape>
class BandedGradient {
  static constexpr int height = Shape.axes[1].taps;
  static constexpr int steps = Shape.steps;
  static constexpr int strips = Shape.images * Shape.strips();
  static constexpr int strip_bytes = Shape.strip_bytes();

 public:
  __forceinline__ BandedGradient() {
    const int pixel = lane_number() / 4 * Shape.pixel_bytes();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      inputs_[i] = offset_of_strip<Shape, Shape.input_strips()>(own_strip(i)) + pixel;
      outputs_[i] =
          offset_of_strip<Shape, Shape.strips()>(own_strip(i)) + pixel + Shape.input_bytes();
    }
  }

  /// The stage has a row of dy, and the row of x under the filter's first.
  __forceinline__ void add_row(int turn, const char* stage) {
    const auto dy_of = [&](int i) {
      const bool is_in_tile = strips == product_strips || own_strip(i) < strips;
      return is_in_tile ? load_shared<8>(stage + outputs_[i]) : Bits<8>{};
    };
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const auto words = paired(dy_of(2 * word), dy_of(2 * word + 1));
#pragma unroll
      for (int i = 0; i < warp_channels; ++i) dy_[turn][i][word] = words.at[i];
    }
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      unsigned a[warp_channels][4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const char* const from = stage + (2 * step + word % 2) * strip_bytes;
        const auto words = paired(load_shared<8>(from + inputs_[word / 2 * 2]),
                                  load_shared<8>(from + inputs_[word / 2 * 2 + 1]));
        // No tap reaches the last input, so ones in its place give the bias gradient.
        const bool is_last = step == steps - 1 && word % 2 == 1 && lane_number() / 4 == 7;
#pragma unroll
        for (int i = 0; i < warp_channels; ++i)
          a[i][word] = is_last ? ones<Element>().at[0] : words.at[i];
      }
#pragma unroll
      for (int row = 0; row < height; ++row) {
#pragma unroll
        for (int i = 0; i < warp_channels; ++i)
          multiply<Element, 2>(sums_[row][step][i], a[i], dy_[(turn + height - row) % height][i]);
      }
    }
  }

  /// `totals` is [channel][tap, and then the bias]. False unless this lane's are finite.
  __forceinline__ bool add_diagonals(float* memory, float* totals) const {
    constexpr BandedShape shape = Shape;
    constexpr Window width = shape.axes[2];
    const auto warp = static_cast<int>(consumer_thread() / warp_size);
    memory += warp * shape.sum_floats();
    float all = 0;
#pragma unroll
    for (int i = 0; i < warp_channels; ++i) {
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2 * height * steps; ++half) {
        const float* const pair = sums_[half / 2 / steps][half / 2 % steps][i] + half % 2 * 2;
        reinterpret_cast<Words<float, 2>*>(memory)[half * warp_size + lane_number()] = {pair[0],
                                                                                        pair[1]};
      }
      __syncwarp();
      for (int tap = lane_number(); tap <= shape.taps(); tap += warp_size) {
        const bool is_bias = tap == shape.taps();
        const int input = is_bias
                              ? 16 * steps - 1
                              : tap / width.taps * 16 * steps + width.position(0, tap % width.taps);
        float total = 0;
#pragma unroll
        for (int output = 0; output < strip_length; ++output)
          total += memory[(input + (is_bias ? 0 : output)) * strip_length + output];
        totals[(warp * warp_channels + i) * (shape.taps() + 1) + tap] = total;
        all += total;
      }
    }
    return is_finite(all);
  }

 private:
  static __forceinline__ int own_strip(int i) { return lane_number() % 4 * 2 + i % 2 + i / 2 * 8; }

  int inputs_[4];
  int outputs_[4];
  unsigned dy_[height][warp_channels][2] = {};
  float sums_[height][steps][warp_channels][4] = {};
};

/// False if the zeros around dy may have turned a total into NaN.
template <class Element, BandedShape Shape>
__forceinline__ bool multiply_gradient_rows(RowPipeline<Shape>& pipeline, int end, float* totals) {
  constexpr int height = Shape.axes[1].taps;
  BandedGradient<Element, Shape> gradient;
#pragma unroll 1
  for (int first = 0; first < end; first += height) {
#pragma unroll
    for (int turn = 0; turn < height; ++turn) {
      if (first + turn >= end) break;
      gradient.add_row(turn, pipeline.stage(pipeline.consumer_wait()));
      pipeline.consumer_release();
    }
  }
  admit_next_kernel();
  sync_consumers<Shape>();
  return gradient.add_diagonals(reinterpret_cast<float*>(pipeline.stage(0)), totals);
}

/// The same on the CUDA cores and without those zeros. A thread has one row of a channel's filter.
template <class Element, BandedShape Shape>
__forceinline__ void sum_gradient_rows_plainly(const GradientArguments& arguments,
                                               const BandedTile<Shape>& tile, int rows,
                                               float* totals) {
  constexpr BandedShape shape = Shape;
  constexpr Window width = shape.axes[2];
  constexpr unsigned strips = shape.images * shape.strips();
  const Image& dy = arguments.dy;
  const auto channel = static_cast<int>(consumer_thread() % shape.channels);
  const auto down = static_cast<int>(consumer_thread() / shape.channels);
  if (down >= shape.axes[1].taps || tile.out.channel + channel >= dy.channels) return;
  float sums[width.taps] = {};
#pragma unroll 2
  for (unsigned job = 0; job < rows * strips; ++job) {
    const auto row = static_cast<int>(job / strips);
    const Place at = place_in_banded_tile<Shape>(tile.out, job % strips, row, channel);
    if (at.image >= dy.batch) continue;
    const StripInputs<Element, Shape> inputs(
        arguments.x, place_in_banded_tile<Shape>(tile.in, job % strips, row + down, channel));
    const Element* const from = address_of<Element>(dy, at);
#pragma unroll
    for (int i = 0; i < strip_length; ++i) {
      const bool present = at.space[2] + i < dy.space[2];
      const float factor =
          Vector<Element, 1>::load(from + wide_product(i, dy.strides.space[2]), present).at[0];
#pragma unroll
      for (int tap = 0; tap < width.taps; ++tap) {
        if (present) sums[tap] += factor * inputs.at[width.position(i, tap)];
      }
    }
  }
#pragma unroll
  for (int tap = 0; tap < width.taps; ++tap)
    totals[channel * (shape.taps() + 1) + down * width.taps + tap] = sums[tap];
}

template <class Element, BandedShape Shape>
__forceinline__ void write_totals(const GradientArguments& arguments, const BandedTile<Shape>& tile,
                                  unsigned partial, const float* totals) {
  constexpr BandedShape shape = Shape;
  const Partials& partials = arguments.partials;
  for (unsigned at = consumer_thread(); at < shape.channels * (shape.taps() + 1);
       at += shape.warps() * warp_size) {
    const int channel = tile.out.channel + static_cast<int>(at / (shape.taps() + 1));
    const unsigned tap = at % (shape.taps() + 1);
    if (channel >= arguments.dy.channels) break;
    if (tap < shape.taps()) {
      write_partial<Element>(partials, int(partial), partials.weights.data,
                             offset_of_weight<Shape>(partials.weights, channel, 0, 0, tap),
                             totals[at]);
    } else if (partials.biases != nullptr) {
      write_partial<Element>(partials, int(partial), partials.biases,
                             channel * partials.bias_stride, totals[at]);
    }
  }
}

/// Each tile gives a partial of its own.
template <class Element, BandedShape Shape>
void banded_gradient(const GradientArguments& arguments) {
  unsigned partial = blockIdx.x;
  const int channel_tile = take(partial, arguments.tiling.channels);
  const BandedTile<Shape> tile(partial, channel_tile, arguments.tiling);
  const int rows = smaller(Shape.axes[1].tile, arguments.dy.space[1] - tile.out.space[1]);
  // Rows in the padding below the image add nothing.
  const int in_image =
      smaller(rows + Shape.axes[1].taps - 1, arguments.x.space[1] - tile.in.space[1]);
  const int end = in_image > rows ? in_image : rows;
  const auto move = [&](RowPipeline<Shape>& pipeline) {
    const InputMover<Element, Shape> x(arguments.x, tile.in);
    const OutputMover<Element, Shape> dy(arguments.dy, tile.out);
#pragma unroll 1
    for (int row = 0; row < end; ++row) {
      char* const stage = pipeline.stage(pipeline.producer_acquire());
      const int own = tile.in.space[1] + row;
      x.load(stage, own, is_inside(own, arguments.x.space[1]));
      dy.load(stage + Shape.input_bytes(), tile.out.space[1] + row, row < rows);
      pipeline.producer_commit_once_copied();
    }
  };
  RowPipeline<Shape>::run(move, [&](RowPipeline<Shape>& pipeline) {
    auto* const totals = pipeline.template after_flags<float>();
    if (!multiply_gradient_rows<Element, Shape>(pipeline, end, totals))
      atomicMin(&pipeline.flag(0), 0);
    sync_consumers<Shape>();
    if (pipeline.flag(0) == 0) {
      sum_gradient_rows_plainly<Element, Shape>(arguments, tile, rows, totals);
      sync_consumers<Shape>();
    }
    write_totals<Element, Shape>(arguments, tile, partial, totals);
  });
}

}  // namespace faltung::cuda
