// The filter gradient of a thin layer on the tensor cores. The products sum over the wide image's
// pixels. Their rows are slots, and their columns wide channels.
#pragma once

#include "cuda/algorithms/thin/shape.hpp"
#include "cuda/device/partials.cuh"
#include "cuda/device/stage.cuh"

namespace faltung::cuda {

/// One warp's sums. Eight pixels in a row of a product are in one row of the tile.
template <class Element, ThinShape Shape>
class ThinGradient {
  static constexpr int row_tiles = Shape.row_tiles;
  static constexpr int column_tiles = Shape.column_tiles;
  static constexpr int slots = Shape.slots();
  static constexpr int stride = Shape.axes[2].stride;
  static constexpr bool is_wide = is_same<Element, float>;

 public:
  __forceinline__ explicit ThinGradient(int row_warp)
      : first_slot_(row_warp * 16 * row_tiles + lane_number() / 4) {
    constexpr ThinShape shape = Shape;
#pragma unroll
    for (int row = 0; row < 2 * row_tiles; ++row) {
      offsets_[row] = shape.slot(smaller(first_slot_ + 8 * row, slots - 1)).offset +
                      lane_number() % 4 * word_length<Element> * stride;
    }
  }

  __forceinline__ void add_pixels(const Element* thin, const Element* wide, int first,
                                  const GradientArguments& arguments, const Place& corner) {
    constexpr ThinShape shape = Shape;
    constexpr int pitch = shape.stage.out.pitches[2];
    const Turned<Element, false> pixels([&](int k) { return wide + (first + k) * pitch; });
    if constexpr (shape.is_swapped != 0) {
      const Place under = inputs_under<Shape>(corner, arguments.tiling);
      if (meets_edge(first, arguments.x, under) && has_non_finite(pixels))
        return add_plainly(thin, wide, first, arguments.x, under);
    }
    const Remainder<Shape> left(arguments.dy, corner);
    unsigned masks[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      masks[half] = mask_of<Element>([&](int i) {
        Place at = place_in_tile<Shape>(first + (is_wide ? 0 : 8 * half));
        at.space[2] += (is_wide ? 4 * half : 0) + lane_number() % 4 * word_length<Element> + i;
        return left.has(at);
      });
    }
    const Element* halves[2] = {thin + shape.offset_of_pixel(first),
                                is_wide ? thin + shape.offset_of_pixel(first) + 4 * stride
                                        : thin + shape.offset_of_pixel(first + 8)};
    Words<unsigned, 4> a[row_tiles];
#pragma unroll
    for (int row = 0; row < 2 * row_tiles; ++row) {
      const bool sums_bias = row == slots / 8 % (2 * row_tiles) && first_slot_ + 8 * row == slots;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned word = load_word(halves[half] + offsets_[row]) & masks[half];
        a[row / 2].at[2 * half + row % 2] = sums_bias ? ones<Element>().at[0] : word;
      }
    }
#pragma unroll
    for (int pair = 0; pair < column_tiles; pair += 2) {
      const auto b = pixels.load(8 * pair, 8 * smaller(pair + 1, column_tiles - 1));
#pragma unroll
      for (int i = 0; i < smaller(2, column_tiles - pair) * row_tiles; ++i) {
        multiply<Element, 2>(sums_[i % row_tiles][pair + i / row_tiles], a[i % row_tiles].at,
                             b.at + i / row_tiles * 2);
      }
    }
  }

  __forceinline__ void add_to(float* totals, bool is_first) const {
    constexpr int pitch = Shape.sum_pitch();
    totals += lane_number() % 4 * 2 * pitch + first_slot_;
#pragma unroll
    for (int row = 0; row < 2 * row_tiles; ++row) {
#pragma unroll
      for (int i = 0; i < 2 * column_tiles; ++i) {
        float& total = totals[(i / 2 * 8 + i % 2) * pitch + 8 * row];
        total = (is_first ? 0 : total) + sums_[row / 2][i / 2][row % 2 * 2 + i % 2];
      }
    }
  }

 private:
  // Whether a product's pixels may have inputs outside the thin image.
  static __forceinline__ bool meets_edge(int first, const Image& image, const Place& corner) {
    constexpr ThinShape shape = Shape;
    constexpr int depth = 2 * chunk_length<Element>;
    // Rows that hold no whole products leave too many cases to tell apart.
    if constexpr (shape.axes[2].tile % depth != 0) return true;
    const Place at = place_in_tile<Shape>(first);
    bool is_clear = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const Window& window = shape.axes[axis];
      const int reach = window.position(axis == 2 ? depth - 1 : 0, window.taps - 1) - window.lead;
      const int start = corner.space[axis] + window.position(at.space[axis], 0);
      is_clear &= start >= 0 && start + reach < image.space[axis];
    }
    return !is_clear;
  }

  static __forceinline__ bool has_non_finite(const Turned<Element, false>& pixels) {
    const Words<unsigned, 4> zeros{};
    float sums[4] = {};
#pragma unroll
    for (int pair = 0; pair < column_tiles; pair += 2) {
      const auto b = pixels.load(8 * pair, 8 * smaller(pair + 1, column_tiles - 1));
      multiply<Element, 2>(sums, zeros.at, b.at);
      multiply<Element, 2>(sums, zeros.at, b.at + 2);
    }
    return warp_has_non_finite(sums[0] + sums[1]);
  }

  // Where the thin image is dy, the zeros around it are no terms of the sums. Each slot has its
  // own, so no product can leave them out. `corner` is that of the thin tile.
  __forceinline__ void add_plainly(const Element* thin, const Element* wide, int first,
                                   const Image& image, const Place& corner) {
    constexpr ThinShape shape = Shape;
#pragma unroll 1
    for (int pixel = first; pixel < first + 2 * chunk_length<Element>; ++pixel) {
      const Place at = place_in_tile<Shape>(pixel);
      const Element* own = wide + pixel * shape.stage.out.pitches[2] + lane_number() % 4 * 2;
#pragma unroll
      for (int row = 0; row < 2 * row_tiles; ++row) {
        const Slot slot = shape.slot(smaller(first_slot_ + 8 * row, slots - 1));
        unsigned tap = slot.tap;
        bool is_term = true;
#pragma unroll
        for (int axis = 2; axis >= 0; --axis) {
          const Window& window = shape.axes[axis];
          const int position = window.position(at.space[axis], take(tap, window.taps));
          is_term &= is_inside(corner.space[axis] + position, image.space[axis]);
        }
        const float value = thin[shape.offset_of_pixel(pixel) + slot.offset];
#pragma unroll
        for (int i = 0; i < 2 * column_tiles; ++i) {
          if (is_term) sums_[row / 2][i / 2][row % 2 * 2 + i % 2] += value * own[i / 2 * 8 + i % 2];
        }
      }
    }
  }

  static __forceinline__ unsigned load_word(const Element* at) {
    if constexpr (is_wide) return load_shared<4>(at).at[0];
    return pair_of(load_shared<2>(at).at[0], load_shared<2>(at + stride).at[0]);
  }

  int first_slot_;
  int offsets_[2 * row_tiles];
  float sums_[row_tiles][column_tiles][4] = {};
};

template <class Element, ThinShape Shape>
__forceinline__ void leave_thin_totals(const GradientArguments& arguments, int partial,
                                       int first_channel, const float* totals) {
  constexpr ThinShape shape = Shape;
  const Partials& partials = arguments.partials;
  const int columns = smaller(shape.columns(), arguments.dy.channels - first_channel);
#pragma unroll 2
  for (int number = int(threadIdx.x); number < columns * shape.slots();
       number += shape.stage.threads()) {
    unsigned column = number;
    const int row = take_small(column, shape.slots());
    const Slot slot = shape.slot(row);
    const int wide = first_channel + static_cast<int>(column);
    const Index offset =
        shape.is_swapped != 0
            ? offset_of_weight<Shape>(partials.weights, 0, slot.channel, wide,
                                      shape.taps() - 1 - slot.tap)
            : offset_of_weight<Shape>(partials.weights, 0, wide, slot.channel, slot.tap);
    write_partial<Element>(partials, partial, partials.weights.data, offset,
                           totals[column * shape.sum_pitch() + row]);
  }
  if (partials.biases == nullptr) return;
  for (int column = int(threadIdx.x); column < columns; column += shape.stage.threads()) {
    write_partial<Element>(partials, partial, partials.biases,
                           (first_channel + column) * partials.bias_stride,
                           totals[column * shape.sum_pitch() + shape.slots()]);
  }
}

/// `arguments.x` is the thin image and `arguments.dy` the wide one.
template <class Element, ThinShape Shape>
void thin_gradient(const GradientArguments& arguments) {
  constexpr ThinShape shape = Shape;
  constexpr int k_slices = shape.stage.warps / shape.row_warps();
  unsigned k_slice = threadIdx.x / warp_size;
  ThinGradient<Element, Shape> gradient(take(k_slice, shape.row_warps()));
  unsigned partial = blockIdx.x;
  const int first_channel = take(partial, arguments.tiling.channels) * shape.columns();
  const auto add = [&](const Element* thin, const Element* wide, const Place& corner) {
    constexpr int pixels = Shape.pixels();
    constexpr int depth = 2 * chunk_length<Element>;
#pragma unroll 2
    for (int first = static_cast<int>(k_slice) * depth; first < pixels; first += k_slices * depth)
      gradient.add_pixels(thin, wide, first, arguments, corner);
  };
  sum_tiles<Element, Shape>(arguments, partial, arguments.partials.count,
                            {0, shape.stage.in.channels, first_channel, shape.columns()}, add);
  auto* totals = shared_memory<float>();
  __syncthreads();
#pragma unroll 1
  for (unsigned turn = 0; turn < k_slices; ++turn) {
    if (turn == k_slice) gradient.add_to(totals, turn == 0);
    __syncthreads();
  }
  leave_thin_totals<Element, Shape>(arguments, static_cast<int>(partial), first_channel, totals);
}

}  // namespace faltung::cuda
