// The depthwise filter gradient on the tensor cores. For one row of the filter, the product over
// strips of 16 columns of dy with the columns of x under them holds each tap's terms on one
// diagonal. The products of all strips add up, and the diagonals are summed once, at the end.
#pragma once

#include "cuda/algorithms/toeplitz/strips.cuh"
#include "cuda/device/partials.cuh"

namespace faltung::cuda {

/// One warp's sums: some rows of one channel's filter, and a block of their taps.
template <class Element, ToeplitzShape Shape>
struct ToeplitzGradient {
  static constexpr int rows = Shape.rows;
  static constexpr int chunks = Shape.chunks;
  static constexpr int stride = Shape.axes[2].stride;
  static constexpr int tiles = Shape.strip / 16;
  static constexpr int last_row = Shape.filter_rows() - 1;

  /// With `IsMasked`, it takes only the strips for which `takes(strip)` holds, and of those the
  /// first `columns` outputs.
  template <bool IsMasked, class Takes>
  __forceinline__ void add_strips(const Element* x, const Element* dy, int first_strip,
                                  bool sums_bias, const Takes& takes, int columns) {
    const Turned<Element, true> outputs(
        [&](int k) { return dy + outputs_of_strip<Shape>(first_strip + k); });
    const Turned<Element, false> inputs(
        [&](int k) { return x + inputs_of_strip<Shape>(first_strip + k); });
    unsigned masks[2] = {~0U, ~0U};
    if constexpr (IsMasked) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int first =
            first_strip + half * chunk_length<Element> + lane_number() % 4 * word_length<Element>;
        masks[half] = mask_of<Element>([&](int i) { return takes(first + i); });
      }
      if (__any_sync(0xffffffffU, (masks[0] | masks[1]) != 0 ? 1 : 0) == 0) return;
    }
    Words<unsigned, 4> a[tiles];
#pragma unroll
    for (int tile = 0; tile < tiles; ++tile) {
      a[tile] = outputs.load(16 * tile, 16 * tile + 8);
#pragma unroll
      for (int i = 0; i < 4; ++i) a[tile].at[i] &= masks[i / 2];
      if (sums_bias) multiply<Element, 2>(bias, a[tile].at, ones<Element>().at);
    }
    constexpr int all_chunks = (tiles - 1) * 2 * stride + chunks;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const int offset = offset_of_filter_row<Shape>(smaller(first_row + row, last_row));
#pragma unroll
      for (int pair = 0; pair < all_chunks; pair += 2) {
        auto b = inputs.load(offset + 8 * pair, offset + 8 * smaller(pair + 1, all_chunks - 1));
#pragma unroll
        for (int i = 0; i < 4; ++i) b.at[i] &= masks[i % 2];
#pragma unroll
        for (int i = 0; i < 2 * tiles; ++i) {
          const int chunk = pair + i % 2 - i / 2 * 2 * stride;
          if (!is_inside(chunk, chunks)) continue;
          multiply_some<Element, 2>(sums[row][chunk], a[i / 2].at, b.at + i % 2 * 2, [&](int sum) {
            return !IsMasked || i / 2 * 16 + sum / 2 * 8 + lane_number() / 4 < columns;
          });
        }
      }
    }
  }

  /// Without the zeros past the end of dy. The strips that end there all have one length, and go
  /// apart from the whole ones.
  __forceinline__ void add_strips_within(const Remainder<Shape>& left, const Element* x,
                                         const Element* dy, int first_strip, bool sums_bias) {
    constexpr int strip = Shape.strip;
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      const auto takes = [&](int number) {
        const Place at = place_of_strip<Shape>(number);
        return left.has(at) && (at.space[2] + strip > left.space[2]) == (part == 1);
      };
      add_strips<true>(x, dy, first_strip, sums_bias, takes,
                       part == 1 ? left.space[2] % strip : strip);
    }
  }

  /// Calls `leave(row, tap, sum)`. `scratch` is the warp's own.
  template <class Leave>
  __forceinline__ void add_diagonals(float* scratch, const Leave& leave) const {
    constexpr Window width = Shape.axes[2];
    constexpr int pitch = Shape.diagonal_pitch();
    const int lane = lane_number();
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      // Rows 8 apart have their diagonals whole chunks apart, and so in the same lane.
#pragma unroll
      for (int i = 0; i < 2 * (chunks - stride); ++i) {
        scratch[lane / 4 * pitch + i / 2 * 8 + lane % 4 * 2 + i % 2] =
            sums[row][i / 2][i % 2] + sums[row][i / 2 + stride][2 + i % 2];
      }
      __syncwarp();
#pragma unroll 1
      for (int tap = lane; tap < width.block; tap += warp_size) {
        float sum = 0;
#pragma unroll
        for (int column = 0; column < 8; ++column)
          sum += scratch[column * pitch + width.position(column, tap)];
        if (first_row + row <= last_row && first_tap + tap < width.taps)
          leave(first_row + row, first_tap + tap, sum);
      }
      __syncwarp();
    }
  }

  int first_row;
  int first_tap;
  float sums[rows][chunks][4] = {};
  float bias[4] = {};
};

/// Whether the shared tile of x holds a NaN or an infinity that a zero past the end of dy would
/// meet. The whole block asks, and looks at whole chunks.
template <class Element, ToeplitzShape Shape>
__forceinline__ bool meets_non_finite(const GradientArguments& arguments, const Element* x,
                                      const Place& corner) {
  constexpr int length = chunk_length<Element>;
  const Remainder<Shape> left(arguments.dy, corner);
  const Place in = inputs_under<Shape>(corner, arguments.tiling);
  float total = 0;
  bool is_partial = false;
  unroll<3>([&]<int Axis> {
    constexpr SharedTile smem = Shape.stage.in;
    constexpr Window window = Shape.axes[Axis];
    constexpr int step = Axis == 2 ? length : 1;
    if (window.overhangs == 0 || left.space[Axis] >= window.tile) return;
    is_partial = true;
    const int first = window.position(left.space[Axis], 0) / step * step;
    const int end = smaller(smem.space[Axis], arguments.x.space[Axis] - in.space[Axis]);
#pragma unroll 1
    for (unsigned number = threadIdx.x;; number += SharedTiles<Element, Shape>::threads) {
      unsigned rest = number;
      Place at;
      if (Axis != 2) at.space[2] = take_small(rest, parts_of(smem.space[2], length)) * length;
      if (Axis != 1) at.space[1] = take_small(rest, smem.space[1]);
      if (Axis != 0) at.space[0] = take_small(rest, smem.space[0]);
      at.channel = take_small(rest, smem.channels);
      at.image = take_small(rest, smem.images);
      at.space[Axis] = first + static_cast<int>(rest) * step;
      if (at.space[Axis] >= end) break;
      const auto chunk =
          Vector<Element, length>::of(load_shared<16>(x + offset_in_smem<Shape.stage.in>(at)));
      for (const float value : chunk.at) total += value;
    }
  });
  return is_partial && __syncthreads_or(is_finite(total) ? 0 : 1) != 0;
}

template <class Element, ToeplitzShape Shape>
void toeplitz_gradient(const GradientArguments& arguments) {
  constexpr ToeplitzShape shape = Shape;
  constexpr int channels = shape.stage.out.channels;
  constexpr int k_slices = shape.stage.warps / shape.jobs();
  const Partials& partials = arguments.partials;
  unsigned split = blockIdx.x;
  const int first_channel = take(split, arguments.tiling.channels) * channels;
  const unsigned warp = threadIdx.x / warp_size;
  unsigned k_slice = warp;
  ToeplitzGradient<Element, Shape> gradient{
      take(k_slice, shape.row_blocks()) * shape.rows,
      take(k_slice, shape.tap_blocks()) * shape.axes[2].block};
  const int c = take(k_slice, channels);
  const bool sums_bias =
      partials.biases != nullptr && gradient.first_row == 0 && gradient.first_tap == 0;
  const int x_offset =
      c * shape.stage.in.channel_pitch + gradient.first_tap * shape.axes[2].dilation;
  const int dy_offset = c * shape.stage.out.channel_pitch;

  sum_tiles<Element, Shape>(arguments, split, partials.count / k_slices,
                            {first_channel, channels, first_channel, channels},
                            [&](const Element* x, const Element* dy, const Place& corner) {
                              constexpr int strips = Shape.strips();
                              constexpr int depth = 2 * chunk_length<Element>;
                              const int start = static_cast<int>(k_slice) * depth;
                              if (meets_non_finite<Element, Shape>(arguments, x, corner)) {
#pragma unroll 1
                                for (int first = start; first < strips; first += k_slices * depth)
                                  gradient.add_strips_within({arguments.dy, corner}, x + x_offset,
                                                             dy + dy_offset, first, sums_bias);
                                return;
                              }
#pragma unroll 1
                              for (int first = start; first < strips; first += k_slices * depth)
                                gradient.template add_strips<false>(
                                    x + x_offset, dy + dy_offset, first, sums_bias,
                                    [](int) { return true; }, 0);
                            });

  __syncthreads();
  const int channel = first_channel + c;
  if (channel >= arguments.groups) return;
  const auto partial = static_cast<int>(split * k_slices + k_slice);
  constexpr int width = shape.axes[2].taps;
  gradient.add_diagonals(
      shared_memory<float>() + warp * 8 * shape.diagonal_pitch(), [&](int row, int tap, float sum) {
        write_partial<Element>(
            partials, partial, partials.weights.data,
            offset_of_weight<Shape>(partials.weights, channel, 0, 0, row * width + tap), sum);
      });
  const float bias = add_over_lanes<4>(gradient.bias[0] + gradient.bias[2]);
  if (sums_bias && lane_number() == 0)
    write_partial<Element>(partials, partial, partials.biases, channel * partials.bias_stride,
                           bias);
}

}  // namespace faltung::cuda
