// Narrow groups on the tensor cores: forward and backward-data. A block loads a tile with its halo
// once. Each tap is then a product of the pixels, shifted, with a small matrix of weights. Strided
// backward-data goes phase by phase, each with only the taps that meet an input.
#pragma once

#include "cuda/algorithms/grouped/pixels.cuh"
#include "cuda/device/epilogue.cuh"

namespace faltung::cuda {

template <class Element, GroupedShape Shape>
struct GroupedProduct {
  static constexpr int row_tiles = Shape.row_tiles;
  static constexpr int column_tiles = Shape.column_tiles;
  static constexpr int chunks = Shape.ins() / chunk_length<Element>;
  static constexpr int pairs = Shape.chunk_pairs(sizeof(Element));
  using Pair = Bits<8>;
  static constexpr int pairs_per_tap = pairs * column_tiles * warp_size;

  /// `rows` are this lane's offsets in `in`, and `weights` its first pair.
  __forceinline__ void add_tap(const Element* in, const int (&rows)[row_tiles],
                               const Pair* weights) {
    unroll<pairs>([&]<int Number> {
      constexpr int count = smaller(2, chunks - 2 * Number);
      Pair b[column_tiles];
#pragma unroll
      for (int column = 0; column < column_tiles; ++column)
        b[column] = load_global<8>(weights + (Number * column_tiles + column) * warp_size);
#pragma unroll
      for (int row = 0; row < row_tiles; ++row) {
        const auto a =
            load_matrices<2 * count>(in + rows[row] + 2 * Number * chunk_length<Element>);
#pragma unroll
        for (int column = 0; column < column_tiles; ++column)
          multiply<Element, count>(sums[row][column], a.at, b[column].at);
      }
    });
  }

  /// The same for each merged group apart, so that its inputs reach no other group's sums.
  __forceinline__ void add_tap_by_group(const Element* in, const int (&rows)[row_tiles],
                                        const Pair* weights, int first_column) {
    constexpr int merged = Shape.merged;
    constexpr int fan_in = Shape.fan_in;
    constexpr int fan_out = Shape.fan_out;
    const auto* words = reinterpret_cast<const unsigned*>(weights);
    unroll<chunks>([&]<int Chunk> {
      constexpr int start = Chunk * chunk_length<Element>;
      const int first_in = start + lane_number() % 4 * word_length<Element>;
      Bits<4> b[column_tiles];
#pragma unroll
      for (int column = 0; column < column_tiles; ++column)
        b[column] =
            load_global<4>(words + (Chunk / 2 * column_tiles + column) * 2 * warp_size + Chunk % 2);
#pragma unroll
      for (int row = 0; row < row_tiles; ++row) {
        const auto a = load_matrices<2>(in + rows[row] + start);
#pragma unroll
        for (int group = start / fan_in;
             group < smaller(merged, parts_of(start + chunk_length<Element>, fan_in)); ++group) {
          const unsigned mask = mask_of<Element>(
              [&](int i) { return is_inside(first_in + i - group * fan_in, fan_in); });
          const unsigned own[2] = {a.at[0] & mask, a.at[1] & mask};
#pragma unroll
          for (int column = 0; column < column_tiles; ++column) {
            multiply_some<Element, 1>(sums[row][column], own, b[column].at, [&](int i) {
              return is_inside(first_column + 8 * column + i % 2 - group * fan_out, fan_out);
            });
          }
        }
      }
    });
  }

  __forceinline__ bool has_non_finite() const {
    float total = 0;
#pragma unroll
    for (const auto& row : sums) total += row[0][0] + row[0][2];
    return warp_has_non_finite(total);
  }

  /// `first_column` is this lane's, in its bundle.
  template <Phase Depth, Phase Height, Phase Width, bool IsByGroup>
  __forceinline__ void add_phase(const Element* in, const int (&rows)[row_tiles],
                                 const Pair* weights, int first_column) {
    constexpr GroupedShape shape = Shape;
    constexpr Phase depth = Depth;
    constexpr Phase height = Height;
    constexpr Phase width = Width;
    constexpr int taps_at_once = IsByGroup ? 1 : Shape.taps_at_once(sizeof(Element));
    constexpr int rows_at_once = parts_of(taps_at_once, Shape.axes[2].taps);
#pragma unroll rows_at_once
    for (int row = 0; row < depth.taps * height.taps; ++row) {
      unsigned plane = row;
      const int line = take(plane, height.taps);
      const int d = static_cast<int>(plane);
      const int first_tap =
          (depth.tap(d) * shape.axes[1].taps + height.tap(line)) * shape.axes[2].taps;
      const Element* inputs =
          in + offset_in_smem<Shape.stage.in>({0, 0, {depth.input(d), height.input(line), 0}});
#pragma unroll taps_at_once
      for (int column = 0; column < width.taps; ++column) {
        const Element* shifted = inputs + width.input(column) * shape.stage.in.pitches[2];
        const Pair* own = weights + (first_tap + width.tap(column)) * pairs_per_tap;
        if constexpr (IsByGroup) {
          add_tap_by_group(shifted, rows, own, first_column);
        } else {
          add_tap(shifted, rows, own);
        }
      }
    }
  }

  /// `rows` are this lane's offsets in `out`, or negative past the last pixel.
  __forceinline__ void finish(const SweepArguments& arguments, int channel, Element* out,
                              const int (&rows)[2 * row_tiles]) const {
    const EpilogueOp<Element, Shape.epilogue_kind> epilogue_op(arguments);
    const int last = arguments.out.channels - 1;
#pragma unroll
    for (int column = 0; column < column_tiles; ++column) {
      const auto first = epilogue_op.terms_of(smaller(channel + 8 * column, last));
      const auto second = epilogue_op.terms_of(smaller(channel + 8 * column + 1, last));
#pragma unroll
      for (int row = 0; row < 2 * row_tiles; ++row) {
        if (rows[row] < 0) continue;
        finish_pair(epilogue_op, sums[row / 2][column] + row % 2 * 2, first, second,
                    out + rows[row] + 8 * column);
      }
    }
  }

  float sums[row_tiles][column_tiles][4] = {};
};

/// A warp's part of the bundles, on the pixels from `first_pixel` on.
template <class Element, GroupedShape Shape>
__forceinline__ void convolve_pixels(const SweepArguments& arguments, const Bits<8>* filter,
                                     int first_bundle, int first_pixel, const Element* in,
                                     Element* out) {
  using Product = GroupedProduct<Element, Shape>;
  constexpr GroupedShape shape = Shape;
  const int lane = lane_number();
  int in_rows[shape.row_tiles];
  int out_rows[2 * shape.row_tiles];
#pragma unroll
  for (int row = 0; row < 2 * shape.row_tiles; ++row) {
    const int first = first_pixel + 8 * row;
    const int pixel = first + lane / 4;
    out_rows[row] = pixel < shape.pixels() ? outputs_of_pixel<Shape>(pixel) : -1;
    if (row % 2 != 0) continue;
    in_rows[row / 2] = inputs_of_pixel<Shape>(smaller(first + row_of_lane(), shape.pixels() - 1)) +
                       column_of_lane<Element>();
  }
#pragma unroll 1
  for (unsigned job = threadIdx.x / warp_size / shape.row_warps;
       job < shape.bundles * shape.column_blocks(); job += shape.stage.warps / shape.row_warps) {
    unsigned bundle = job;
    const int column = take(bundle, shape.column_blocks()) * shape.column_tiles * 8 + lane % 4 * 2;
    const int first_group = (first_bundle + static_cast<int>(bundle)) * shape.merged;
    if (first_group >= arguments.groups) break;
    const auto* weights =
        filter + lane +
        (first_bundle * shape.column_blocks() + job) * (shape.taps() * Product::pairs_per_tap);
    const Element* inputs = in + bundle * shape.ins();
    Element* outputs = out + bundle * shape.outs() + column;
    const int channel = first_group * shape.fan_out + column;
    unroll<Shape.phases()>([&]<int Number> {
      constexpr int w = Number % Shape.axes[2].upsample;
      constexpr int h = Number / Shape.axes[2].upsample % Shape.axes[1].upsample;
      constexpr int d = Number / Shape.axes[2].upsample / Shape.axes[1].upsample;
      Product product;
      constexpr Phase depth = Shape.axes[0].phase(d);
      constexpr Phase height = Shape.axes[1].phase(h);
      constexpr Phase width = Shape.axes[2].phase(w);
      product.template add_phase<depth, height, width, false>(inputs, in_rows, weights, column);
      if constexpr (Shape.merged > 1) {
        if (product.has_non_finite()) {
          product = {};
          product.template add_phase<depth, height, width, true>(inputs, in_rows, weights, column);
        }
      }
      product.finish(arguments, channel,
                     outputs + offset_in_smem<Shape.stage.out>({0, 0, {d, h, w}}), out_rows);
    });
  }
}

template <class Element, GroupedShape Shape>
void grouped(const SweepArguments& arguments) {
  constexpr int bundles = Shape.bundles;
  unsigned tile = blockIdx.x;
  const int first_bundle = take(tile, arguments.tiling.channels) * bundles;
  const auto compute = [&](const Element* in, Element* out) {
    constexpr GroupedShape shape = Shape;
    constexpr int step = 16 * shape.row_tiles;
    const auto* filter = once_written<Bits<8>>(arguments.filter.data);
#pragma unroll 1
    for (int first = static_cast<int>(threadIdx.x / warp_size % shape.row_warps) * step;
         first < shape.pixels(); first += shape.row_warps * step) {
      convolve_pixels<Element, Shape>(arguments, filter, first_bundle, first, in, out);
    }
  };
  sweep_tile<Element, Shape>(
      arguments, tile, channels_of_bundles<Shape>(first_bundle), [] {}, compute);
}

/// Brings a filter of any strides into the order that `grouped` reads, a thread for each word.
template <class Element, GroupedShape Shape>
void grouped_filter(const SweepArguments& arguments) {
  constexpr GroupedShape shape = Shape;
  admit_next_kernel();
  const unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned rest = number;
  int in = take(rest, 2) * chunk_length<Element>;
  in += take(rest, 4) * word_length<Element>;
  int out = take(rest, 8 * shape.column_tiles);
  in += take(rest, shape.chunk_pairs(sizeof(Element))) * 2 * chunk_length<Element>;
  const int tap = take(rest, shape.taps());
  out += take(rest, shape.column_blocks()) * 8 * shape.column_tiles;
  const auto bundle = static_cast<int>(rest);
  if (bundle * shape.merged >= arguments.groups) return;
  const Filter& filter = arguments.filter;
  static_cast<unsigned*>(const_cast<void*>(arguments.out.data))[number] =
      word_of<Element>([&](int i) {
        Index offset = 0;
        const bool present =
            find_weight<Shape>(filter, arguments.groups, bundle, out, in + i, tap, offset);
        return Vector<Element, 1>::load(static_cast<const Element*>(filter.data) + offset, present)
            .at[0];
      });
}

}  // namespace faltung::cuda
