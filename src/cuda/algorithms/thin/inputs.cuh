// From a few channels to many, on the tensor cores. A product's rows are pixels, and it sums over
// slots, which lanes pick from the thin tile by a table of offsets.
#pragma once

#include "cuda/algorithms/thin/shape.hpp"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/stage.cuh"

namespace faltung::cuda {

/// One warp's sums. A lane takes 8 bytes of neighbouring slots in each step, and the packed filter
/// is [channel tile][step][pair of column tiles][lane].
template <class Element, ThinShape Shape>
class ThinInputs {
  static constexpr int row_tiles = Shape.row_tiles;
  static constexpr int column_tiles = Shape.column_tiles;
  static constexpr int pixels = Shape.pixels();
  static constexpr int run = Shape.run;
  static constexpr int run_bytes = run * sizeof(Element);
  static constexpr int loads = 8 / run_bytes;

 public:
  static constexpr int steps = Shape.steps(sizeof(Element));
  static constexpr int runs = steps * 4 * loads;
  static constexpr int weights_per_step = parts_of(column_tiles, 2) * warp_size;

  __forceinline__ ThinInputs(const Element* in, int first_pixel)
      : pixel_(first_pixel + lane_number() / 4) {
    constexpr ThinShape shape = Shape;
#pragma unroll
    for (int row = 0; row < 2 * row_tiles; ++row)
      rows_[row] = in + shape.offset_of_pixel(smaller(pixel_ + 8 * row, pixels - 1));
  }

  __forceinline__ void add(const int* table, const Bits<16>* weights) {
#pragma unroll 2
    for (int step = 0; step + 1 < steps; ++step) add_step<false>(step, table, weights);
    add_step<true>(steps - 1, table, weights);
    if constexpr (Shape.slots() > Shape.channels * Shape.taps()) {
      float total = 0;
#pragma unroll
      for (const auto& row : sums_) total += row[0][0] + row[0][2];
      if (!warp_has_non_finite(total)) return;
      clear(sums_);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) add_step<true, true>(step, table, weights);
    }
  }

  __forceinline__ void finish(const EpilogueOp<Element, Shape.epilogue_kind>& epilogue_op,
                              const float* biases, int first_channel, int last_channel,
                              Element* out) const {
    constexpr int pitch = Shape.stage.out.pitches[2];
    const int first_column = lane_number() % 4 * 2;
#pragma unroll
    for (int column = 0; column < column_tiles; ++column) {
      const auto bias = Vector<float, 2>::of(load_shared<8>(biases + 8 * column + first_column));
      const auto terms = [&](int i) -> ChannelTerms<float> {
        const int channel = smaller(first_channel + 8 * column + first_column + i, last_channel);
        return {epilogue_op.scale_of(channel), bias.at[i]};
      };
      const ChannelTerms<float> pair[2] = {terms(0), terms(1)};
#pragma unroll
      for (int row = 0; row < 2 * row_tiles; ++row) {
        if (pixels % (16 * row_tiles) != 0 && pixel_ + 8 * row >= pixels) continue;
        finish_pair(epilogue_op, sums_[row / 2][column] + row % 2 * 2, pair[0], pair[1],
                    out + (pixel_ + 8 * row) * pitch + 8 * column + first_column);
      }
    }
  }

 private:
  template <bool IsLast, bool MasksIdleSlots = false>
  __forceinline__ void add_step(int step, const int* table, const Bits<16>* weights) {
    constexpr int slots = Shape.slots();
    const int first_run = (4 * step + lane_number() % 4) * loads;
    const auto offsets = load_shared<4 * loads>(table + first_run);
    Words<unsigned, 4> a[row_tiles];
#pragma unroll
    for (int row = 0; row < 2 * row_tiles; ++row) {
      Bits<run_bytes> pieces[loads];
#pragma unroll
      for (int i = 0; i < loads; ++i) {
        pieces[i] =
            load_shared<run_bytes>(reinterpret_cast<const char*>(rows_[row]) + offsets.at[i]);
        if (IsLast && slots < runs * run && (first_run + i) * run >= slots) pieces[i] = {};
      }
#pragma unroll
      for (int word = 0; word < 2; ++word) a[row / 2].at[2 * word + row % 2] = join(pieces, word);
    }
    if constexpr (MasksIdleSlots) {
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        const unsigned mask = mask_of<Element>([&](int i) {
          constexpr ThinShape shape = Shape;
          return shape.slot(first_run * run + word * word_length<Element> + i).is_real;
        });
#pragma unroll
        for (int row = 0; row < 2 * row_tiles; ++row) a[row / 2].at[2 * word + row % 2] &= mask;
      }
    }
#pragma unroll
    for (int column = 0; column < column_tiles; ++column) {
      const auto b = load_global<16>(weights + step * weights_per_step + column / 2 * warp_size);
#pragma unroll
      for (int row = 0; row < row_tiles; ++row)
        multiply<Element, 2>(sums_[row][column], a[row].at, b.at + column % 2 * 2);
    }
  }

  static __forceinline__ unsigned join(const Bits<run_bytes>* pieces, int word) {
    if constexpr (loads == 4) return pair_of(pieces[2 * word].at[0], pieces[2 * word + 1].at[0]);
    return loads == 2 ? pieces[word].at[0] : pieces[0].at[word];
  }

  int pixel_;
  const Element* rows_[2 * row_tiles];
  float sums_[row_tiles][column_tiles][4] = {};
};

template <class Element, ThinShape Shape>
void thin_inputs(const SweepArguments& arguments) {
  using Product = ThinInputs<Element, Shape>;
  constexpr int columns = Shape.columns();
  constexpr int size = Shape.stage.size();
  constexpr int channels = Shape.stage.in.channels;
  unsigned tile = blockIdx.x;
  const int slice = take(tile, arguments.tiling.channels);
  const EpilogueOp<Element, Shape.epilogue_kind> epilogue_op(arguments);
  auto* biases = reinterpret_cast<float*>(shared_memory<Element>() + size);
  auto* table = reinterpret_cast<int*>(biases + columns);
  const auto prepare = [&] {
    constexpr ThinShape shape = Shape;
    for (int i = int(threadIdx.x); i < Product::runs; i += shape.stage.threads()) {
      const int slot = smaller(i * shape.run, shape.slots() - shape.run);
      table[i] = shape.slot(slot).offset * int{sizeof(Element)};
    }
    for (int i = int(threadIdx.x); i < columns; i += shape.stage.threads())
      biases[i] = epilogue_op.bias_of(smaller(slice * columns + i, arguments.out.channels - 1));
  };
  const auto compute = [&](const Element* in, Element* out) {
    constexpr ThinShape shape = Shape;
    constexpr int step = 16 * shape.row_tiles;
    const auto* weights = once_written<Bits<16>>(arguments.filter.data) + lane_number() +
                          slice * (Product::steps * Product::weights_per_step);
#pragma unroll 1
    for (int first = static_cast<int>(threadIdx.x / warp_size) * step; first < shape.pixels();
         first += shape.stage.warps * step) {
      Product product(in, first);
      product.add(table, weights);
      product.finish(epilogue_op, biases, slice * columns, arguments.out.channels - 1, out);
    }
  };
  sweep_tile<Element, Shape>(arguments, tile, {0, channels, slice * columns, columns}, prepare,
                             compute);
}

/// Brings a filter of any strides into the order that `thin_inputs` reads, a thread for each word.
template <class Element, ThinShape Shape>
void thin_inputs_filter(const SweepArguments& arguments) {
  admit_next_kernel();
  constexpr int columns = Shape.columns();
  const unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned rest = number;
  int first = take(rest, 2) * word_length<Element>;
  int out = take(rest, 2) * 8;
  first += take(rest, 4) * 2 * word_length<Element>;
  out += take(rest, 8);
  out += take(rest, parts_of(columns, 16)) * 16;
  first += take(rest, ThinInputs<Element, Shape>::steps) * 2 * chunk_length<Element>;
  if (static_cast<int>(rest) * columns >= arguments.out.channels) return;
  out += static_cast<int>(rest) * columns;
  static_cast<unsigned*>(const_cast<void*>(arguments.out.data))[number] =
      word_of<Element>([&](int i) {
        constexpr ThinShape shape = Shape;
        const Slot slot = shape.slot(first + i);
        return weight_at<Element, Shape>(arguments.filter, out, slot.channel, slot.tap,
                                         slot.is_real && out < arguments.out.channels);
      });
}

}  // namespace faltung::cuda
