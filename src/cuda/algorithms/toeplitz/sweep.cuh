// Depthwise convolution on the tensor cores. Along a row, convolving is a product with a banded
// Toeplitz matrix. That matrix is never stored: each of its columns is the row of the filter,
// shifted, so a lane reads its part straight from a copy of that row with zeros around it.
#pragma once

#include "cuda/algorithms/toeplitz/strips.cuh"
#include "cuda/device/epilogue.cuh"

namespace faltung::cuda {

template <class Element, ToeplitzShape Shape>
struct Toeplitz {
  static constexpr int channels = Shape.stage.out.channels;
  static constexpr int filter_rows = Shape.filter_rows();
  static constexpr int row_words = Shape.row_words(sizeof(Element));
  static constexpr int tiles = Shape.strip / 8;
  static constexpr int chunks = Shape.chunks;
  static constexpr int depth = chunk_length<Element>;
  /// The chunks from the inputs of 8 outputs to those of the next 8.
  static constexpr int tile_step = 8 * Shape.axes[2].stride / depth;

  /// Word i of a row starts at the weight for input i - front of the first output, so that a pair
  /// of weights is one aligned load wherever it starts.
  static __forceinline__ void spread_filter(const SweepArguments& arguments, int first_channel,
                                            unsigned* words) {
    constexpr ToeplitzShape shape = Shape;
    const Filter& filter = arguments.filter;
#pragma unroll 4
    for (unsigned number = threadIdx.x; number < channels * filter_rows * row_words;
         number += shape.stage.threads()) {
      unsigned rest = number;
      const int first = take_small(rest, row_words) - shape.front() - shape.axes[2].lead;
      const int row = take_small(rest, filter_rows);
      const int channel = first_channel + static_cast<int>(rest);
      const Element* weights =
          static_cast<const Element*>(filter.data) +
          offset_of_weight<Shape>(filter, channel, 0, 0, row * shape.axes[2].taps);
      words[number] = word_of<Element>([&](int i) {
        constexpr Window width = Shape.axes[2];
        const int tap = (first + i) / width.dilation;
        const bool present = channel < arguments.groups && is_inside(tap, width.taps) &&
                             (first + i) % width.dilation == 0;
        return Vector<Element, 1>::load(weights + tap * filter.strides.space[2], present).at[0];
      });
    }
  }

  /// One step along one row of the filter. Both pointers are this lane's own.
  __forceinline__ void add_step(const Element* inputs, const unsigned* words) {
    constexpr int all_chunks = (tiles - 1) * tile_step + chunks;
    unsigned band[chunks];
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) band[chunk] = words[chunk * depth];
    unroll<parts_of(all_chunks, 2)>([&]<int Pair> {
      constexpr int count = smaller(2, all_chunks - 2 * Pair);
      const auto a = load_matrices<2 * count>(inputs + 2 * Pair * depth);
#pragma unroll
      for (int tile = 0; tile < tiles; ++tile) {
        const int chunk = 2 * Pair - tile * tile_step;
        const bool has_first = is_inside(chunk, chunks);
        const bool has_second = is_inside(chunk + 1, chunks);
        if (has_first && !has_second) multiply<Element, 1>(sums[tile], a.at, band + chunk);
        if constexpr (count == 2) {
          if (has_first && has_second) multiply<Element, 2>(sums[tile], a.at, band + chunk);
          if (!has_first && has_second) multiply<Element, 1>(sums[tile], a.at + 2, band);
        }
      }
    });
  }

  __forceinline__ void add_filter(const Element* inputs, const unsigned* words) {
    constexpr ToeplitzShape shape = Shape;
    const int lane = lane_number();
    words += shape.front() + lane % 4 * word_length<Element> - lane / 4 * shape.axes[2].stride;
    constexpr int unrolled = shape.steps > 1 ? 1 : smaller(filter_rows, 9);
#pragma unroll unrolled
    for (int row = 0; row < filter_rows; ++row) {
#pragma unroll 2
      for (int step = 0; step < shape.steps; ++step) {
        add_step(inputs + offset_of_filter_row<Shape>(row) + step * chunks * depth,
                 words + row * row_words + step * chunks * depth);
      }
    }
  }

  __forceinline__ void finish(const SweepArguments& arguments, int channel, int first_strip,
                              Element* out) const {
    constexpr ToeplitzShape shape = Shape;
    const EpilogueOp<Element, Shape.epilogue_kind> epilogue_op(arguments);
    const auto terms = epilogue_op.terms_of(channel);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int strip = first_strip + lane_number() / 4 + 8 * half;
      if (strip >= shape.strips()) continue;
      Element* to = out + outputs_of_strip<Shape>(strip) + lane_number() % 4 * 2;
#pragma unroll
      for (int tile = 0; tile < tiles; ++tile)
        finish_pair(epilogue_op, sums[tile] + 2 * half, terms, terms, to + 8 * tile);
    }
  }

  __forceinline__ bool has_non_finite() const {
    float total = 0;
#pragma unroll
    for (const auto& tile : sums) total += tile[0] + tile[2];
    return warp_has_non_finite(total);
  }

  /// Adds `Taps` taps of one row to neighbouring outputs. `inputs` starts a chunk.
  template <int Taps, int Count>
  static __forceinline__ void add_plainly(const Element* inputs, const unsigned* words,
                                          float (&outputs)[Count]) {
    constexpr Window width = Shape.axes[2];
    using Word = Vector<Element, word_length<Element>>;
    const auto* own = reinterpret_cast<const Bits<16>*>(inputs);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
#pragma unroll
      for (int tap = 0; tap < Taps; ++tap) {
        const int at = width.position(i, tap);
        const Bits<16> chunk = own[at / depth];
        outputs[i] += Word::of({words[tap * width.dilation]}).at[0] *
                      Vector<Element, depth>::of(chunk).at[at % depth];
      }
    }
  }

  /// In the place of add_filter() and finish(), without the zeros around the band. It runs on the
  /// CUDA cores, with half a strip to a lane. The pointers are those of the channel.
  static __forceinline__ void convolve_plainly(const SweepArguments& arguments, int channel,
                                               int first_strip, const Element* in,
                                               const unsigned* words, Element* out) {
    constexpr ToeplitzShape shape = Shape;
    constexpr Window width = shape.axes[2];
    constexpr int whole = width.taps / 8 * 8 * width.dilation;
    constexpr int count = 8 * parts_of(tiles, 2);
    const int strip = first_strip + lane_number() % 16;
    if (strip >= shape.strips()) return;
    // The halves overlap if the tiles are odd in number.
    const bool is_second = lane_number() >= 16;
    const int first = is_second ? shape.strip - count : 0;
    in += inputs_of_strip<Shape>(strip) + first * width.stride;
    words += shape.front() + width.lead;
    float outputs[count] = {};
#pragma unroll 1
    for (int row = 0; row < filter_rows; ++row, words += row_words) {
      const Element* inputs = in + offset_of_filter_row<Shape>(row);
#pragma unroll 1
      for (int at = 0; at < whole; at += 8 * width.dilation)
        add_plainly<8>(inputs + at, words + at, outputs);
      add_plainly<width.taps % 8>(inputs + whole, words + whole, outputs);
    }
    const EpilogueOp<Element, Shape.epilogue_kind> epilogue_op(arguments);
    const auto terms = epilogue_op.terms_of(channel);
    out += outputs_of_strip<Shape>(strip) + first;
#pragma unroll
    for (int i = 0; i < count; i += 2) {
      if (!is_second || first + i >= count)
        finish_pair(epilogue_op, outputs + i, terms, terms, out + i);
    }
  }

  float sums[tiles][4] = {};
};

template <class Element, ToeplitzShape Shape>
void toeplitz(const SweepArguments& arguments) {
  using Product = Toeplitz<Element, Shape>;
  constexpr int channels = Product::channels;
  constexpr int tiles_size = Shape.stage.size();
  unsigned tile = blockIdx.x;
  const int first_channel = take(tile, arguments.tiling.channels) * channels;
  auto* words = reinterpret_cast<unsigned*>(shared_memory<Element>() + tiles_size);
  const auto prepare = [&] { Product::spread_filter(arguments, first_channel, words); };
  const auto compute = [&](const Element* in, Element* out) {
    constexpr ToeplitzShape shape = Shape;
    constexpr int strips = shape.strips();
    // A NaN is seldom alone, so after the first the warp spares itself the product.
    bool is_plain = false;
#pragma unroll 1
    for (unsigned item = threadIdx.x / warp_size; item < channels * parts_of(strips, 16);
         item += shape.stage.warps) {
      unsigned c = item;
      const int first_strip = take(c, parts_of(strips, 16)) * 16;
      const int channel = first_channel + static_cast<int>(c);
      if (channel >= arguments.groups) break;
      const Element* inputs = in + c * shape.stage.in.channel_pitch;
      const unsigned* filter = words + c * Product::filter_rows * Product::row_words;
      Element* outputs = out + c * shape.stage.out.channel_pitch;
      if (!is_plain) {
        Product product;
        const int strip = smaller(first_strip + row_of_lane(), strips - 1);
        product.add_filter(inputs + column_of_lane<Element>() + inputs_of_strip<Shape>(strip),
                           filter);
        is_plain = product.has_non_finite();
        if (!is_plain) product.finish(arguments, channel, first_strip, outputs);
      }
      if (is_plain)
        Product::convolve_plainly(arguments, channel, first_strip, inputs, filter, outputs);
    }
  };
  sweep_tile<Element, Shape>(arguments, tile, {first_channel, channels, first_channel, channels},
                             prepare, compute);
}

}  // namespace faltung::cuda
