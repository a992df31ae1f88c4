// Rows of a tile with channels last, from global memory to the operands of each channel's products.
// They stay as they lie: a lane loads four channels of two pixels, and pairs them up in registers.
#pragma once

#include "cuda/algorithms/banded/shape.hpp"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/fragments.cuh"
#include "cuda/device/pipeline.cuh"
#include "cuda/device/place.cuh"

namespace faltung::cuda {

/// The corners of a block's outputs and inputs.
template <BandedShape Shape>
struct BandedTile {
  __forceinline__ BandedTile(unsigned number, int channel_tile, const Tiling& tiling)
      : out(take_space<Shape>(number, tiling)) {
    out.image = static_cast<int>(number) * Shape.images;
    out.channel = channel_tile * Shape.channels;
    in = inputs_under<Shape>(out, tiling);
  }

  Place out;
  Place in;
};

/// Among those that multiply.
__forceinline__ unsigned consumer_thread() { return threadIdx.x - warpgroup_threads; }

template <BandedShape Shape>
__forceinline__ void sync_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(Shape.warps() * warp_size) : "memory");
}

/// One thread's place in the pipeline of rows.
template <BandedShape Shape>
struct RowPipeline : Pipeline<Shape.stages> {
  static constexpr int unflagged = 0x7fffffff;

  /// Runs `move(pipeline)` or `multiply(pipeline)`. The flags start as the largest int.
  template <class Move, class Multiply>
  static __forceinline__ void run(const Move& move, const Multiply& multiply) {
    RowPipeline::begin_with_threads(warpgroup_threads, Shape.warps() * warp_size);
    if (threadIdx.x < Shape.stages) flag(threadIdx.x) = unflagged;
    __syncthreads();
    RowPipeline pipeline;
    if (warpgroup_number() == 0) {
      give_up_registers<mover_registers>();
      move(pipeline);
      finish_own_copies();
    } else {
      take_registers<Shape.consumer_registers()>();
      if (consumer_thread() < Shape.warps() * warp_size) multiply(pipeline);
    }
  }

  static __forceinline__ char* stage(unsigned slot) {
    return shared_memory<char>() + barrier_bytes + slot * Shape.stage_bytes();
  }
  static __forceinline__ int& flag(unsigned slot) {
    return shared_memory<int>()[Shape.flag_offset() / 4 + slot];
  }
  template <class Value>
  static __forceinline__ Value* after_flags() {
    return reinterpret_cast<Value*>(&flag(most_banded_stages));
  }
};

/// Each thread moves the same chunks of every row. The first `Width` pixels of `Strips` count.
template <class Element, BandedShape Shape, int Strips, int Width>
class RowMover {
  static constexpr int chunks = Shape.channels / 8;
  static constexpr int units = Shape.images * Strips * strip_length * chunks;
  static constexpr int threads =
      warpgroup_threads / (chunks * strip_length) * chunks * strip_length;
  static constexpr int own_units = parts_of(units, threads);

 public:
  __forceinline__ RowMover(const Image& image, Place corner)
      : row_bytes_(2 * int(image.strides.space[1])) {
    constexpr BandedShape shape = Shape;
    const unsigned first_pixel = threadIdx.x / chunks;
    shared_offset_ = static_cast<int>(first_pixel / strip_length * shape.strip_bytes() +
                                      first_pixel % strip_length * shape.pixel_bytes() +
                                      threadIdx.x % chunks * 16);
    // The compiler would else work it out again for each row.
    asm volatile("" : "+r"(shared_offset_));
    corner.space[1] = 0;
    first_ = address_of<Element>(image, corner);
#pragma unroll
    for (int own = 0; own < own_units; ++own) {
      unsigned rest = threadIdx.x + own * threads;
      const int channel = take(rest, chunks) * 8;
      const int pixel = take(rest, Strips * strip_length);
      const auto sample = static_cast<int>(rest);
      offsets_[own] =
          sample * int(image.strides.outer) + pixel * int(image.strides.space[2]) + channel;
      const bool is_present =
          pixel < Width && sample < Shape.images && corner.image + sample < image.batch &&
          corner.channel + channel < image.channels && is_inside(corner.space[0], image.space[0]) &&
          is_inside(corner.space[2] + pixel, image.space[2]);
      present_ |= (is_present ? 1U : 0U) << own;
    }
  }

  /// From `offset` elements past the image. What lies outside becomes zeros.
  __forceinline__ void load(char* to, int row, bool has_row, Index offset = 0) const {
    const Element* const from = row_at(row) + offset;
    const unsigned present = has_row ? present_ : 0;
#pragma unroll
    for (int own = 0; own < own_units; ++own) {
      if (exists(own))
        start_copy<16>(to + shared_offset(own), advanced(from, offsets_[own]),
                       (present >> own & 1U) != 0);
    }
  }

  __forceinline__ void store(const char* from, int row) const {
    Element* const to = row_at(row);
#pragma unroll
    for (int own = 0; own < own_units; ++own) {
      if (exists(own))
        store_global<16>(advanced(to, offsets_[own]), load_shared<16>(from + shared_offset(own)),
                         (present_ >> own & 1U) != 0);
    }
  }

 private:
  static __forceinline__ bool exists(int own) {
    return threadIdx.x < smaller(threads, units - own * threads) ||
           smaller(threads, units - own * threads) == warpgroup_threads;
  }

  // The threads make up whole strips, so each keeps its place in a strip.
  __forceinline__ int shared_offset(int own) const {
    constexpr int step = threads / chunks / strip_length * Shape.strip_bytes();
    return shared_offset_ + own * step;
  }

  __forceinline__ Element* row_at(int row) const {
    Element* start = first_;
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(start) : "r"(row), "r"(row_bytes_));
    return start;
  }

  int shared_offset_;
  Element* first_;
  int row_bytes_;
  int offsets_[own_units];
  unsigned present_ = 0;
};

template <class Element, BandedShape Shape>
using InputMover = RowMover<Element, Shape, Shape.input_strips(), Shape.axes[2].all_inputs()>;
template <class Element, BandedShape Shape>
using OutputMover = RowMover<Element, Shape, Shape.strips(), Shape.axes[2].tile>;

/// Where this warp's channels of a product's strip start, in a row with `Pitch` strips for each
/// image. Strips past the tile repeat its last.
template <BandedShape Shape, int Pitch>
__forceinline__ int offset_of_strip(int number) {
  constexpr BandedShape shape = Shape;
  unsigned image = smaller(number, shape.images * shape.strips() - 1);
  const int strip = take(image, shape.strips());
  return (static_cast<int>(image) * Pitch + strip) * shape.strip_bytes() +
         static_cast<int>(consumer_thread() / warp_size) * 2 * warp_channels;
}

/// A word for each of four channels, with its values at two places.
__forceinline__ Words<unsigned, warp_channels> paired(const Bits<8>& first, const Bits<8>& second) {
  Words<unsigned, warp_channels> words;
#pragma unroll
  for (int i = 0; i < warp_channels; ++i)
    words.at[i] = __byte_perm(first.at[i / 2], second.at[i / 2], i % 2 == 0 ? 0x5410U : 0x7632U);
  return words;
}

/// For the plain sums: the inputs under a strip, in one row and channel.
template <class Element, BandedShape Shape>
struct StripInputs {
  static constexpr int count = Shape.axes[2].position(strip_length - 1, Shape.axes[2].taps - 1) + 1;

  __forceinline__ StripInputs(const Image& image, const Place& first) {
    const Element* const from = address_of<Element>(image, first);
    const bool has_row =
        is_inside(first.space[0], image.space[0]) && is_inside(first.space[1], image.space[1]);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      at[i] = Vector<Element, 1>::load(from + wide_product(i, image.strides.space[2]),
                                       has_row && is_inside(first.space[2] + i, image.space[2]))
                  .at[0];
    }
  }

  float at[count];
};

/// That strip of the tile, at a row and a channel that count from its corner.
template <BandedShape Shape>
__forceinline__ Place place_in_banded_tile(Place corner, unsigned strip, int row, int channel) {
  corner.space[2] += take(strip, Shape.strips()) * strip_length;
  corner.image += static_cast<int>(strip);
  corner.space[1] += row;
  corner.channel += channel;
  return corner;
}

}  // namespace faltung::cuda
