// Moves tiles between an image and shared memory. Where one has contiguous channels and the other
// contiguous columns, each thread transposes its units in registers, so that both layouts of an
// image are read and written in vectors.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/gather.cuh"
#include "cuda/device/shared_tile.hpp"
#include "cuda/device/warp.cuh"

namespace faltung::cuda {

/// Element `index` of each of `Length` runs. `twist` changes which bytes each word picks.
template <class Element, int Length, class Run>
__forceinline__ auto across(const Run* runs, int index, unsigned twist) {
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

template <SharedTile Shape>
__forceinline__ int offset_in_smem(const Place& at) {
  constexpr SharedTile smem = Shape;
  int pixel = at.image * smem.image_pitch;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    pixel += smem.offset_of_slot(axis, at.space[axis] + smem.fronts[axis]);
  return smem.channel_pitch == 1 ? pixel + smem.in_chunks(at.channel)
                                 : smem.in_chunks(pixel) + at.channel * smem.channel_pitch;
}

/// One shared tile at one place of an image, for `Threads` threads that start at a multiple of that
/// number. Channels from `channel_end` on count as outside.
template <class Element, SharedTile Shape, int Threads>
class TileMover {
  static constexpr bool is_channels_last = Shape.is_channels_last != 0;
  static constexpr int units = Shape.units();
  /// In the image, a unit is `count` runs of `length` elements.
  static constexpr int length = is_channels_last ? Shape.channel_run : Shape.column_run;
  static constexpr int count = is_channels_last ? Shape.column_run : Shape.channel_run;
  static constexpr int bytes = length * sizeof(Element);
  /// A transposed unit of several chunks is stored chunk by chunk.
  static constexpr int turned_count = smaller(count, 16 / sizeof(Element));
  static constexpr int turned_bytes = turned_count * sizeof(Element);
  static constexpr bool has_box = Shape.box_for(Threads).rounds != 0;
  static constexpr int rounds = has_box ? Shape.box_for(Threads).rounds : parts_of(units, Threads);
  /// Whether all of a thread's units have the same scales and shifts.
  static constexpr bool has_one_affine = Shape.prologue.coefficient_bytes != 0 &&
                                         Threads % (Shape.channels / Shape.channel_run) == 0 &&
                                         (Shape.images == 1 || Shape.prologue.is_per_sample == 0);

 public:
  __forceinline__ TileMover(const Image& image, const Place& corner, int channel_end, Element* smem)
      : image_(image),
        corner_(corner),
        channel_end_(smaller(channel_end, image.channels)),
        first_(address_of<Element>(image, corner)),
        smem_(smem) {
    // The compiler would else keep each round's offset in a register, from tile to tile.
    if constexpr (has_box) asm volatile("" : "+r"(thread_));
  }

  __forceinline__ const Place& corner() const { return corner_; }
  __forceinline__ int channel_end() const { return channel_end_; }
  __forceinline__ Element* smem() const { return smem_; }

  /// What lies outside the image becomes zeros. It is complete after finish_copies(), and with a
  /// prologue after finish_prologue() before that.
  __forceinline__ void load(const PrologueArguments& prologue = {}) const {
    load_from<true>(0, prologue);
  }

  /// What beta multiplies, which lies `offset` elements from the image.
  __forceinline__ void load_old(Index offset) const { load_from<false>(offset, {}); }

  /// A direct copy passes no register, so each thread goes over its own units again.
  __forceinline__ void finish_prologue(const PrologueArguments& prologue) const {
    if constexpr (Shape.prologue.changes_values() && Shape.copies_directly(sizeof(Element))) {
      const Affine own = affine_of_thread(prologue);
      finish_own_copies();
      for_each_unit(prologue, [&](const Unit& unit) {
        if (!unit.has(0)) return;
        store_shared<bytes>(unit.shared,
                            mapped(load_shared<bytes>(unit.shared), unit, prologue, own));
      });
    }
  }

  /// With channels last, calls `use(address)` about once for each sector in the image.
  template <class Use>
  __forceinline__ void for_each_sector(const Use& use) const {
    for_each_unit({}, [&](const Unit& unit) {
      if (unit.has(0) && (unit.channel - corner_.channel) * sizeof(Element) % 32 == 0)
        use(unit.global);
    });
  }

  __forceinline__ void store() const {
    for_each_unit({}, [&](const Unit& unit) {
      if constexpr (Shape.transposes()) {
        Bits<turned_bytes> runs[length];
#pragma unroll
        for (int i = 0; i < length; ++i)
          runs[i] = load_shared<turned_bytes>(unit.shared + (i ^ swaps()) * unit.shared_step);
        Element* run = unit.global;
#pragma unroll
        for (int i = 0; i < count; ++i, run = next_run(run))
          store_global<bytes>(run, across<Element, length>(runs, i, swaps() * 0x4444), unit.has(i));
      } else {
        store_global<bytes>(unit.global, load_shared<bytes>(unit.shared), unit.has(0));
      }
    });
  }

 private:
  struct Affine {
    float scales[length];
    float shifts[length];
  };

  struct Unit {
    __forceinline__ bool has(int run) const {
      if (count == 1 || Shape.has_whole_units != 0) return is_whole;
      return is_inside(first_run + run, run_limit);
    }

    Element* global;
    Element* shared;
    /// Between the runs of a transposed unit.
    int shared_step;
    int first_run;
    int run_limit;
    bool is_whole;
    /// For its coefficients.
    int image;
    int channel;
  };

  /// A unit lies at the sum of the two places. With a box, the second is a constant.
  struct Turn {
    Place own;
    Place round;
    bool exists;
  };

  static __forceinline__ Place place_of(const int (&digits)[unit_digits]) {
    constexpr SharedTile smem = Shape;
    return {digits[5],
            (digits[0] + digits[4]) * smem.channel_run,
            {digits[3], digits[2], digits[1] * smem.column_run}};
  }

  __forceinline__ Turn turn_in(unsigned round) const {
    constexpr SharedTile smem = Shape;
    constexpr UnitBox box = Shape.box_for(Threads);
    unsigned rest = has_box ? thread_ : round * Threads + thread_;
    bool exists = has_box ? round < rounds : rest < units;
    if (has_box && box.lanes < Threads) exists &= thread_ < box.lanes;
    int own[unit_digits];
    int first[unit_digits] = {};
    unroll<unit_digits>([&]<int Digit> {
      constexpr int all = smem.units_along(Digit);
      constexpr int extent = has_box ? box.extents[Digit] : all;
      own[Digit] = take_small(rest, extent);
      if (has_box) first[Digit] = take(round, parts_of(all, extent)) * extent;
      if (first[Digit] + extent > all) exists &= own[Digit] < all - first[Digit];
    });
    return {place_of(own), place_of(first), exists};
  }

  // Eight lanes with a pair of pixels each meet in the same banks, unless four take theirs in the
  // other order.
  static __forceinline__ int swaps() {
    constexpr bool collides = !is_channels_last && length == 2 && Shape.phases[2] == 1;
    return collides ? static_cast<int>(threadIdx.x / 4 % 2) : 0;
  }

  // A step from run to run takes fewer instructions than a product for each.
  __forceinline__ Element* next_run(Element* run) const {
    return advanced(run, int(is_channels_last ? image_.strides.space[2] : image_.strides.channel));
  }

  template <class Move>
  __forceinline__ void for_each_unit(const PrologueArguments& prologue, const Move& move) const {
    constexpr int whole_rounds = has_box ? 0 : units / Threads;
#pragma unroll 4
    for (int round = 0; round < whole_rounds; ++round) {
      Turn turn = turn_in(round);
      turn.exists = true;
      move(unit_at(turn, prologue));
    }
    if (has_box && !turn_in(0).exists) return;
#pragma unroll
    for (int round = whole_rounds; round < rounds; ++round) {
      if (const Turn turn = turn_in(round); turn.exists) move(unit_at(turn, prologue));
    }
  }

  // The host has checked that offsets within a shared tile fit an int.
  __forceinline__ Element* global_at(const Turn& turn) const {
    const Strides& strides = image_.strides;
    const Place& at = turn.own;
    Element* global = advanced(
        first_, at.image * int(strides.outer) + at.channel * int(strides.channel) +
                    at.space[0] * int(strides.space[0]) + at.space[1] * int(strides.space[1]) +
                    at.space[2] * int(strides.space[2]));
    const auto step = [&](int steps, Index stride) {
      if (steps != 0) global = advanced(global, int(stride), steps);
    };
    step(turn.round.image, strides.outer);
    step(turn.round.channel, strides.channel);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) step(turn.round.space[axis], strides.space[axis]);
    return global;
  }

  __forceinline__ Unit unit_at(const Turn& turn, const PrologueArguments& prologue) const {
    constexpr SharedTile smem = Shape;
    const auto sum = [](const Place& a, const Place& b) {
      return Place{a.image + b.image,
                   a.channel + b.channel,
                   {a.space[0] + b.space[0], a.space[1] + b.space[1], a.space[2] + b.space[2]}};
    };
    const Place in_image = sum(sum(corner_, turn.own), turn.round);
    const int width = image_.space[2];
    int column = in_image.space[2];
    Element* global = global_at(turn);
    bool present = turn.exists;
    if (smem.images > 1) present &= in_image.image < image_.batch;
    if constexpr (smem.prologue.moves_pixels()) {
      // A unit is one pixel wide then.
      global = const_cast<Element*>(
          gathered_address<Element, Shape.prologue>(image_, prologue, in_image, present));
      column = 0;
    } else {
      present &= is_inside(in_image.space[0], image_.space[0]);
      present &= is_inside(in_image.space[1], image_.space[1]);
    }
    present &= is_channels_last ? in_image.channel < channel_end_ : is_inside(column, width);
    const int first_run = is_channels_last ? column : in_image.channel;
    const int limit = is_channels_last ? width : channel_end_;

    Place at = sum(turn.own, turn.round);
    const int offset = offset_in_smem<Shape>(at);
    Element* const shared =
        smem.is_linear() ? smem_ + offset_in_smem<Shape>(turn.own) +
                               (offset_in_smem<Shape>(turn.round) - offset_in_smem<Shape>({}))
                         : smem_ + offset;
    ++at.space[2];
    int step = is_channels_last ? smem.channel_pitch : smem.pitches[2];
    if (!is_channels_last && smem.phases[2] > 1) step = offset_in_smem<Shape>(at) - offset;
    return {global,
            shared,
            step,
            first_run,
            present ? limit : 0,
            bool(present & is_inside(first_run, limit)),
            in_image.image,
            in_image.channel};
  }

  template <bool IsOperand>
  __forceinline__ void load_from(Index offset, const PrologueArguments& prologue) const {
    if constexpr (Shape.copies_directly(sizeof(Element))) {
      for_each_unit(prologue, [&](const Unit& unit) {
        start_copy<bytes, Shape.chunk_pitch != 0>(unit.shared, unit.global + offset, unit.has(0));
      });
    } else {
      constexpr int most = Shape.units_in_flight(sizeof(Element));
      load_in_batches<IsOperand, parts_of(rounds, parts_of(rounds, most))>(offset, prologue);
    }
  }

  // They are packed, and aligned like the image's runs of channels.
  static __forceinline__ Affine affine_at(const PrologueArguments& prologue, int image, int channel,
                                          bool present) {
    using Coefficient =
        typename Choice<Shape.prologue.coefficient_bytes == sizeof(float), float, Element>::Type;
    const auto load = [&](const Coefficients& of) {
      return Vector<Coefficient, length>::load(
          static_cast<const Coefficient*>(of.data) + image * of.image_stride + channel,
          of.type != StoredAs::absent && present);
    };
    const auto scales = load(prologue.scale);
    const auto shifts = load(prologue.shift);
    Affine affine;
#pragma unroll
    for (int i = 0; i < length; ++i) {
      affine.scales[i] = prologue.scale.type != StoredAs::absent ? scales.at[i] : 1;
      affine.shifts[i] = shifts.at[i];
    }
    return affine;
  }

  __forceinline__ Affine affine_of_thread(const PrologueArguments& prologue) const {
    if constexpr (!has_one_affine) return {};
    constexpr int runs = Shape.channels / Shape.channel_run;
    const int channel = corner_.channel + static_cast<int>(thread_ % runs) * length;
    return affine_at(prologue, corner_.image, channel, channel < channel_end_);
  }

  // For a unit that is in the image.
  static __forceinline__ Bits<bytes> mapped(const Bits<bytes>& run, const Unit& unit,
                                            const PrologueArguments& prologue, const Affine& own) {
    auto values = Vector<Element, length>::of(run);
    if constexpr (Shape.prologue.coefficient_bytes != 0) {
      const Affine affine =
          has_one_affine ? own : affine_at(prologue, unit.image, unit.channel, unit.has(0));
#pragma unroll
      for (int i = 0; i < length; ++i)
        values.at[i] = values.at[i] * affine.scales[i] + affine.shifts[i];
    }
    return activated_bits<Shape.prologue.activation>(values, prologue.slope);
  }

  template <bool IsOperand, int Batch>
  __forceinline__ void load_in_batches(Index offset, const PrologueArguments& prologue) const {
    const Affine own = affine_of_thread(prologue);
    constexpr int unrolled = has_box ? parts_of(rounds, Batch) : 1;
    if (!turn_in(0).exists) return;
#pragma unroll unrolled
    for (unsigned first = 0; has_box ? first < rounds : turn_in(first).exists; first += Batch) {
      Bits<bytes> runs[Batch][count];
      Unit to[Batch];
#pragma unroll
      for (int b = 0; b < Batch; ++b) {
        Unit unit = unit_at(turn_in(first + b), prologue);
        to[b] = unit;
        unit.global += offset;
#pragma unroll
        for (int i = 0; i < count; ++i, unit.global = next_run(unit.global))
          runs[b][i] = load_global<bytes>(unit.global, unit.has(i));
      }
#pragma unroll
      for (int b = 0; b < Batch; ++b) {
        if (turn_in(first + b).exists) put<IsOperand>(runs[b], to[b], prologue, own);
      }
    }
  }

  template <bool IsOperand>
  static __forceinline__ void put(Bits<bytes> (&runs)[count], const Unit& to,
                                  const PrologueArguments& prologue, const Affine& own) {
    if constexpr (Shape.prologue.changes_values()) {
#pragma unroll
      for (int i = 0; i < count; ++i)
        runs[i] = to.has(i) ? mapped(runs[i], to, prologue, own) : runs[i];
    }
    if constexpr (IsOperand && is_same<Element, float>) {
#pragma unroll
      for (int i = 0; i < count * length; ++i) {
        unsigned& word = runs[i / length].at[i % length];
        word = round_to_tf32(word);
      }
    }
    if constexpr (Shape.transposes()) {
#pragma unroll
      for (int i = 0; i < length * count / turned_count; ++i) {
        const int piece = i / length;
        store_shared<turned_bytes>(
            to.shared + piece * Shape.chunk_pitch + (i % length ^ swaps()) * to.shared_step,
            across<Element, turned_count>(runs + piece * turned_count, i % length,
                                          swaps() * 0x2222));
      }
    } else {
      store_shared<bytes>(to.shared, runs[0]);
    }
  }

  const Image& image_;
  Place corner_;
  int channel_end_;
  Element* first_;
  Element* smem_;
  unsigned thread_ = threadIdx.x % Threads;
};

}  // namespace faltung::cuda
