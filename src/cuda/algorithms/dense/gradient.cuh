// The filter gradient of wide groups and dense layers on Hopper. The products sum over pixels.
// Their rows are input channels under a tap, and their columns output channels.
#pragma once

#include "cuda/algorithms/dense/operand_queue.cuh"
#include "cuda/algorithms/dense/tile_pipeline.cuh"
#include "cuda/device/fragments.cuh"
#include "cuda/device/partials.cuh"

namespace faltung::cuda {

/// The weights that a block sums: a slice of one group's inputs by a slice of its outputs.
template <DenseShape Shape>
struct Slices {
  __forceinline__ explicit Slices(const GradientArguments& arguments)
      : fan_in(arguments.x.channels / arguments.groups),
        fan_out(arguments.dy.channels / arguments.groups),
        split(blockIdx.x) {
    constexpr DenseShape shape = Shape;
    unsigned rest = take(split, arguments.tiling.channels);
    first_in = take(rest, parts_of(fan_in, shape.in.channels)) * shape.in.channels;
    first_out = take(rest, parts_of(fan_out, shape.columns)) * shape.columns;
    group = static_cast<int>(rest);
  }

  int fan_in;
  int fan_out;
  unsigned split;
  int first_in;
  int first_out;
  int group;
};

/// One warp's sums. Its rows come in eights, each 8 input channels under one tap.
template <class Element, DenseShape Shape>
class DenseGradient {
  static constexpr int products = Shape.products;
  static constexpr int columns = Shape.columns;
  static constexpr int slots = Shape.operand_slots(products, columns);
  static constexpr int taps = Shape.taps();
  static constexpr int channels = Shape.in.channels;
  static constexpr int eights = channels / 8 * taps;
  static constexpr int piece = Shape.sum_piece();
  static constexpr int pitch = Shape.sum_pitch();
  static constexpr int depth = 2 * chunk_length<Element>;
  static constexpr int steps = parts_of(Shape.pixels(), depth);
  static constexpr bool is_wide = is_same<Element, float>;

 public:
  __forceinline__ DenseGradient(int warp, Element* table)
      : first_eight_(warp * 2 * products), table_(reinterpret_cast<int*>(table)) {
    for (int pixel = warp * warp_size + lane_number(); pixel < Shape.table_size();
         pixel += Shape.warpgroups * warpgroup_threads)
      table_[pixel] = pixel < Shape.pixels() ? offset_of_pixel(pixel) : 0;
    sync_warpgroups<Shape.warpgroups>();
#pragma unroll
    for (int i = 0; i < (is_wide ? 2 : 1) * products; ++i) {
      offsets_[i] = is_wide ? offset_of_row(first_eight_ + i, lane_number() / 4)
                            : offset_of_row(first_eight_ + 2 * i + lane_number() / 8 % 2, 0);
    }
#pragma unroll
    for (WgmmaSums& sums : sums_) pin<columns>(sums);
  }

  __forceinline__ void add_tile(const Element* x, const Element* dy, const Remainder<Shape>& left) {
    constexpr unsigned chunk_bytes = Shape.out.chunk_pitch * sizeof(Element);
    // Whether a square's rows run across the channels, and not along the pixels.
    constexpr bool is_turned = Shape.out.channel_pitch == 1;
    constexpr unsigned summed_step = is_turned ? 8 * 16 : chunk_bytes;
    const Squares squares(dy, summed_step, is_turned ? chunk_bytes : 8 * 16);
    constexpr int pixels = is_wide ? 2 : 1;
    int first_pixel = is_wide ? lane_number() % 4 : lane_number() % 8 + lane_number() / 16 * 8;
    // The compiler would else keep what follows from it for each step, from tile to tile.
    if constexpr (slots > products) asm volatile("" : "+r"(first_pixel));
    // Where the next step's pixels lie. With spare registers, that is looked up a whole step ahead.
    int places[pixels];
    Source sources[pixels];
    const auto look_up = [&](int step) {
#pragma unroll
      for (int i = 0; i < pixels; ++i) places[i] = table_[step * depth + first_pixel + 4 * i];
    };
    const auto fetch = [&](int step, int product) {
#pragma unroll
      for (int i = 0; i < (product == 0 ? pixels : 0); ++i)
        sources[i] = source_of(x, places[i], step * depth + first_pixel + 4 * i, left);
      const Bits<16> operand = operand_of(sources, product);
      if (product == (slots > products ? 0 : products - 1)) look_up(step + 1);
      return operand;
    };
    look_up(0);
    run_products<steps, products, slots>(
        fetch, [&](int step, int product, const Bits<16>& operand) {
          start_product<Element, columns, is_turned>(sums_[product], operand, squares,
                                                     step * 2 * summed_step);
        });
  }

  /// The sums pass through `memory`, so that neighbouring threads write neighbouring weights.
  __forceinline__ void leave(const Partials& partials, const Slices<Shape>& slices, float* memory) {
#pragma unroll
    for (WgmmaSums& sums : sums_) pin<columns>(sums);
    const bool has_taps_first = partials.weights.strides.channel >= taps;
    void* data = const_cast<void*>(partials.weights.data);
    unroll<parts_of(columns, piece)>([&]<int Number> {
      constexpr int first = Number * piece;
      sync_warpgroups<Shape.warpgroups>();
      lay_out<first>(has_taps_first, memory);
      sync_warpgroups<Shape.warpgroups>();
      if (partials.stride != 0) {
        write(static_cast<float*>(data) + slices.split * partials.stride, 1, partials.weights,
              slices, first, has_taps_first, memory);
      } else {
        write(static_cast<Element*>(data), float(partials.epilogue.alpha), partials.weights, slices,
              first, has_taps_first, memory);
      }
    });
  }

 private:
  /// Where a lane loads one pixel's rows from.
  struct Source {
    __forceinline__ const char* at(int offset) const { return first + offset * scale; }

    const char* first;
    int scale;
  };

  // A pixel that dy lacks reads the zeros at the end of the table, in every row.
  __forceinline__ Source source_of(const Element* x, int place, int pixel,
                                   const Remainder<Shape>& left) const {
    constexpr int pixels = Shape.pixels();
    const auto* first = reinterpret_cast<const char*>(x) + place;
    bool is_present = left.has(place_in_tile<Shape>(pixel));
    if (pixels % depth != 0) is_present &= pixel < pixels;
    return {is_present ? first : reinterpret_cast<const char*>(table_ + steps * depth),
            is_present ? 1 : 0};
  }

  __forceinline__ Bits<16> operand_of(const Source* pixels, int product) const {
    if constexpr (is_wide) {
      Bits<16> words;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words.at[i] = load_shared<4>(pixels[i / 2].at(offsets_[2 * product + i % 2])).at[0];
      return words;
    } else {
      return load_matrices<4, true>(pixels[0].at(offsets_[product]));
    }
  }

  template <int First>
  __forceinline__ void lay_out(bool has_taps_first, float* memory) const {
    const int lane = lane_number();
#pragma unroll
    for (int row = 0; row < 2 * products; ++row) {
      const int eight = first_eight_ + row;
      if (eight >= eights) break;
      const int in = eight / taps * 8 + lane / 4;
      float* to = memory + lane % 4 * 2 * pitch +
                  (has_taps_first ? in * taps + eight % taps : eight % taps * channels + in);
#pragma unroll
      for (int i = 0; i < smaller(piece, columns - First) / 4; ++i)
        to[(i / 2 * 8 + i % 2) * pitch] = sums_[row / 2].at[First / 8 + i / 2][row % 2 * 2 + i % 2];
    }
  }

  // A thread takes one weight of eight output channels at a time.
  template <class Stored>
  static __forceinline__ void write(Stored* data, float alpha, const Filter& filter,
                                    const Slices<Shape>& slices, int first_column,
                                    bool has_taps_first, const float* memory) {
    using One = Vector<Stored, 1>;
    constexpr int threads = Shape.warpgroups * warpgroup_threads;
    constexpr unsigned rows = channels * taps;
#pragma unroll 1
    for (unsigned job = threadIdx.x - Shape.producers() * warpgroup_threads;
         job < rows * smaller(piece, columns - first_column) / 8; job += threads) {
      const auto row = static_cast<int>(job % rows);
      const auto column = static_cast<int>(job / rows) * 8;
      const int in = slices.first_in + (has_taps_first ? row / taps : row % channels);
      const int out = slices.first_out + first_column + column;
      const int outs = in < slices.fan_in ? slices.fan_out - out : 0;
      Stored* to = data + offset_of_weight<Shape>(filter, slices.group, out, in,
                                                  has_taps_first ? row % taps : row / channels);
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = alpha * memory[(column + i) * pitch + row];
#pragma unroll
      for (int i = 0; i < 8; ++i, to += filter.strides.outer)
        store_global<One::bytes>(to, One{values[i]}.bits(), i < outs);
    }
  }

  static __forceinline__ int offset_of_row(int eight, int channel) {
    constexpr DenseShape shape = Shape;
    unsigned rest = smaller(eight, eights - 1);
    int offset = 0;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const int tap = take(rest, shape.axes[axis].taps);
      offset += shape.in.offset_of_slot(axis, shape.axes[axis].position(0, tap));
    }
    return (offset + shape.in.in_chunks(rest * 8 + channel)) * int{sizeof(Element)};
  }

  static __forceinline__ int offset_of_pixel(unsigned rest) {
    constexpr DenseShape shape = Shape;
    int offset = 0;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis)
      offset += take_small(rest, shape.axes[axis].tile) * shape.in.pitches[axis];
    return (offset + static_cast<int>(rest) * shape.in.image_pitch) * int{sizeof(Element)};
  }

  int first_eight_;
  /// Where each pixel lies in the tile of x, in bytes. Looking that up is quicker than working it
  /// out.
  int* table_;
  /// From there to this lane's rows.
  int offsets_[2 * products];
  WgmmaSums sums_[products];
};

template <class Element, DenseShape Shape>
void dense_gradient(const GradientArguments& arguments) {
  constexpr int x_size = Shape.in.size;
  using Tiles = TilePipeline<Element, Shape, x_size + Shape.out.size>;
  const Tiling& tiling = arguments.tiling;
  const auto load = [&](Tiles& pipeline) {
    constexpr int threads = Shape.producers() * warpgroup_threads;
    const Slices<Shape> slices(arguments);
    const int x_start = slices.group * slices.fan_in;
    const int dy_start = slices.group * slices.fan_out;
#pragma unroll 1
    for (unsigned tile = slices.split; tile < tiling.count; tile += arguments.partials.count) {
      Corners<Shape> corners(tile, tiling);
      corners.in.channel = x_start + slices.first_in;
      corners.out.channel = dy_start + slices.first_out;
      pipeline.fill([&](Element* buffer) {
        using X = TileMover<Element, Shape.in, threads>;
        using Dy = TileMover<Element, Shape.out, threads>;
        const X x(arguments.x, corners.in, x_start + slices.fan_in, buffer);
        x.load(arguments.prologue);
        Dy(arguments.dy, corners.out, dy_start + slices.fan_out, buffer + x_size).load();
        x.finish_prologue(arguments.prologue);
      });
    }
  };
  const auto compute = [&](Tiles& pipeline, int warpgroup) {
    DenseGradient<Element, Shape> gradient(
        4 * warpgroup + static_cast<int>(threadIdx.x / warp_size % 4),
        Tiles::memory_after_buffers());
#pragma unroll 1
    for (unsigned tile = Slices<Shape>(arguments).split; tile < tiling.count;
         tile += arguments.partials.count) {
      unsigned rest = tile;
      const Remainder<Shape> left(arguments.dy, take_space<Shape>(rest, tiling));
      pipeline.drain(
          [&](const Element* buffer) { gradient.add_tile(buffer, buffer + x_size, left); });
    }
    admit_next_kernel();
    constexpr int barrier_floats = barrier_bytes / sizeof(float);
    gradient.leave(arguments.partials, Slices<Shape>(arguments),
                   shared_memory<float>() + barrier_floats);
  };
  Tiles::run(load, compute);
}

}  // namespace faltung::cuda
