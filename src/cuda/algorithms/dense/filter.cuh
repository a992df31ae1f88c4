// Brings a filter of any strides into the order that `dense` reads. A block loads the weights of
// one product under all taps, in their order in memory, and deals them out to the lanes.
#pragma once

#include "cuda/algorithms/dense/shape.hpp"
#include "cuda/device/fragments.cuh"
#include "cuda/device/place.cuh"

namespace faltung::cuda {

template <class Element, FilterTile Shape>
__forceinline__ void load_filter_tile(const SweepArguments& arguments, Element* memory) {
  constexpr FilterTile shape = Shape;
  constexpr int bytes = shape.run * sizeof(Element);
  const int fan_in = arguments.in.channels / arguments.groups;
  const int fan_out = arguments.out.channels / arguments.groups;
  unsigned group = blockIdx.x;
  const int first_in =
      take(group, padded_to(fan_in, shape.in_step) / shape.extents[1]) * shape.extents[1];
  const int first_out =
      take(group, padded_to(fan_out, shape.out_step) / warpgroup_rows) * warpgroup_rows;
#pragma unroll 4
  for (unsigned first = threadIdx.x * shape.run; first < shape.count();
       first += warpgroup_threads * shape.run) {
    unsigned rest = first;
    int at[3];
    unroll<3>([&]<int Rank> {
      constexpr int axis = Shape.order[Rank];
      constexpr int extent = Shape.extents[axis];
      at[axis] = take_small(rest, extent);
    });
    const int out = first_out + at[0];
    const int in = first_in + at[1];
    const bool present = out < fan_out && in < fan_in;
    const Element* from =
        static_cast<const Element*>(arguments.filter.data) +
        offset_of_weight<Shape>(arguments.filter, int(group), out, in, shape.turned(at[2]));
    Element* to =
        memory + at[0] * shape.pitches[0] + at[1] * shape.pitches[1] + at[2] * shape.pitches[2];
    if constexpr (bytes == 2) {
      store_shared<bytes>(to, load_global<bytes>(from, present));
    } else {
      start_copy<bytes>(to, from, present);
    }
  }
  finish_copies();
}

template <class Element, FilterTile Shape>
void dense_filter(const SweepArguments& arguments) {
  constexpr FilterTile shape = Shape;
  constexpr int taps = shape.extents[2];
  admit_next_kernel();
  auto* memory = shared_memory<Element>();
  load_filter_tile<Element, Shape>(arguments, memory);
  const int lane = lane_number();
  const Element* own = memory + (threadIdx.x / warp_size * 16 + lane / 4) * shape.pitches[0] +
                       lane % 4 * word_length<Element> * shape.pitches[1];
  auto* packed = static_cast<Bits<16>*>(const_cast<void*>(arguments.out.data)) +
                 Index{blockIdx.x} * taps * warpgroup_threads + threadIdx.x;
#pragma unroll 3
  for (int tap = 0; tap < taps; ++tap) {
    Bits<16> words;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      words.at[word] = word_of<Element>([&](int i) {
        return float(own[word % 2 * 8 * shape.pitches[0] +
                         (word / 2 * chunk_length<Element> + i) * shape.pitches[1] +
                         shape.turned(tap) * shape.pitches[2]]);
      });
    }
    store_global<16>(packed + tap * warpgroup_threads, words);
  }
}

}  // namespace faltung::cuda
