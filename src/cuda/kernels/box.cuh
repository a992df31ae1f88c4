// Moves boxes between an image and shared memory. Where one has contiguous channels and the other
// contiguous columns, each thread transposes its units in registers, so that both layouts of an
// image are read and written in vectors.
#pragma once

#include "cuda/kernels/place.cuh"
#include "cuda/kernels/staged.hpp"
#include "cuda/kernels/warp.cuh"

namespace faltung::cuda {

/// Element `index` of each of `Length` runs. `twist` changes which bytes each word picks.
template <class Element, class Run, int Length>
__forceinline__ auto across(const Run (&runs)[Length], int index, unsigned twist) {
  constexpr int bytes = Length * sizeof(Element);
  Bits<bytes> run;
#pragma unroll
  for (int word = 0; word < parts_of(bytes, 4); ++word) {
    if constexpr (sizeof(Element) == 4) {
      run.at[word] = runs[word].at[index];
    } else {
      run.at[word] = __byte_perm(runs[2 * word].at[index / 2],
                                 runs[smaller(2 * word + 1, Length - 1)].at[index / 2],
                                 (index % 2 == 0 ? 0x5410U : 0x7632U) ^ twist);
    }
  }
  return run;
}

/// What a thread loads before it waits for any of it.
inline constexpr int words_in_flight = 32;

template <Box Shape>
__forceinline__ int offset_in_box(const Place& at) {
  constexpr Box box = Shape;
  return at.image * box.image_pitch + at.channel * box.channel_pitch +
         at.space[0] * box.pitches[0] + at.space[1] * box.pitches[1] + at.space[2] * box.pitches[2];
}

/// One box at one place of an image. Channels from `channel_end` on count as outside.
template <class Element, Box Shape, int Threads>
class BoxMover {
  static constexpr bool is_channels_last = Shape.is_channels_last != 0;
  static constexpr int units = Shape.units();
  /// In the image, a unit is `count` runs of `length` elements.
  static constexpr int length = is_channels_last ? Shape.channel_run : Shape.column_run;
  static constexpr int count = is_channels_last ? Shape.column_run : Shape.channel_run;
  static constexpr int shared_step = is_channels_last ? Shape.channel_pitch : Shape.pitches[2];
  static constexpr int bytes = length * sizeof(Element);
  static constexpr int turned_bytes = count * sizeof(Element);
  static constexpr int rounds = parts_of(units, Threads);

 public:
  __forceinline__ BoxMover(const Image& image, const Place& corner, int channel_end, Element* box)
      : image_(image),
        corner_(corner),
        channel_end_(smaller(channel_end, image.channels)),
        first_(address_of<Element>(image, corner)),
        box_(box) {}

  /// What lies outside the image becomes zeros. It is complete after finish_copies().
  template <bool IsOperand = true>
  __forceinline__ void load() const {
    if constexpr (Shape.copies_directly(sizeof(Element))) {
      for_each_unit(
          [](const Unit& unit) { start_copy<bytes>(unit.shared, unit.global, unit.has(0)); });
    } else {
      constexpr int most = smaller(8, parts_of(words_in_flight, count * parts_of(bytes, 4)));
      load_in_batches<IsOperand, parts_of(rounds, parts_of(rounds, most))>();
    }
  }

  __forceinline__ void store() const {
    for_each_unit([&](const Unit& unit) {
      if constexpr (Shape.transposes()) {
        Bits<turned_bytes> runs[length];
#pragma unroll
        for (int i = 0; i < length; ++i)
          runs[i] = load_shared<turned_bytes>(unit.shared + (i ^ swaps()) * shared_step);
#pragma unroll
        for (int i = 0; i < count; ++i)
          store_global<bytes>(run_of(unit, i), across<Element>(runs, i, swaps() * 0x4444),
                              unit.has(i));
      } else {
        store_global<bytes>(unit.global, load_shared<bytes>(unit.shared), unit.has(0));
      }
    });
  }

 private:
  struct Unit {
    __forceinline__ bool has(int run) const { return is_inside(first_run + run, run_limit); }

    Element* global;
    Element* shared;
    int first_run;
    int run_limit;
  };

  // Eight lanes with a pair of pixels each meet in the same banks, unless four take theirs in the
  // other order.
  static __forceinline__ int swaps() {
    return !is_channels_last && length == 2 ? static_cast<int>(threadIdx.x / 4 % 2) : 0;
  }

  __forceinline__ Element* run_of(const Unit& unit, int run) const {
    return unit.global +
           wide_product(run, is_channels_last ? image_.strides.space[2] : image_.strides.channel);
  }

  template <class Move>
  __forceinline__ void for_each_unit(const Move& move) const {
#pragma unroll 4
    for (int round = 0; round < units / Threads; ++round)
      move(unit_at(round * Threads + threadIdx.x));
    if (threadIdx.x < units % Threads) move(unit_at(units - units % Threads + threadIdx.x));
  }

  // The host has checked that offsets within a box fit an int.
  __forceinline__ Unit unit_at(unsigned number) const {
    constexpr Box box = Shape;
    constexpr int channel_units = box.channels / box.channel_run;
    bool present = true;
    Place at;
    if (is_channels_last) at.channel = take_small(number, channel_units) * box.channel_run;
    at.space[2] = take_small(number, box.space[2] / box.column_run) * box.column_run;
    at.space[1] = take_small(number, box.space[1]);
    at.space[0] = take_small(number, box.space[0]);
    if (!is_channels_last) at.channel = take_small(number, channel_units) * box.channel_run;
    if (box.images > 1) at.image = static_cast<int>(number);

    const Strides& strides = image_.strides;
    const int offset = at.image * int(strides.outer) + at.channel * int(strides.channel) +
                       at.space[0] * int(strides.space[0]) + at.space[1] * int(strides.space[1]) +
                       at.space[2] * int(strides.space[2]);
    const int channel = corner_.channel + at.channel;
    const int column = corner_.space[2] + at.space[2];
    const int width = image_.space[2];
    if (box.images > 1) present &= corner_.image + at.image < image_.batch;
    present &= is_inside(corner_.space[0] + at.space[0], image_.space[0]);
    present &= is_inside(corner_.space[1] + at.space[1], image_.space[1]);
    present &= is_channels_last ? channel < channel_end_ : is_inside(column, width);
    const int limit = is_channels_last ? width : channel_end_;
    return {first_ + offset, box_ + offset_in_box<Shape>(at), is_channels_last ? column : channel,
            present ? limit : 0};
  }

  template <bool IsOperand, int Batch>
  __forceinline__ void load_in_batches() const {
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < units; first += Batch * Threads) {
      Bits<bytes> runs[Batch][count];
      Element* to[Batch];
#pragma unroll
      for (int b = 0; b < Batch; ++b) {
        Unit unit = unit_at(first + b * Threads);
        if (first + b * Threads >= units) unit.run_limit = 0;
        to[b] = unit.shared;
#pragma unroll
        for (int i = 0; i < count; ++i)
          runs[b][i] = load_global<bytes>(run_of(unit, i), unit.has(i));
      }
#pragma unroll
      for (int b = 0; b < Batch; ++b) {
        if (first + b * Threads < units) put<IsOperand>(runs[b], to[b]);
      }
    }
  }

  template <bool IsOperand>
  static __forceinline__ void put(Bits<bytes> (&runs)[count], Element* to) {
    if constexpr (IsOperand && is_same<Element, float>) {
#pragma unroll
      for (int i = 0; i < count * length; ++i) {
        unsigned& word = runs[i / length].at[i % length];
        word = round_to_tf32(word);
      }
    }
    if constexpr (Shape.transposes()) {
#pragma unroll
      for (int i = 0; i < length; ++i)
        store_shared<turned_bytes>(to + (i ^ swaps()) * shared_step,
                                   across<Element>(runs, i, swaps() * 0x2222));
    } else {
      store_shared<bytes>(to, runs[0]);
    }
  }

  const Image& image_;
  Place corner_;
  int channel_end_;
  Element* first_;
  Element* box_;
};

}  // namespace faltung::cuda
