// The end of a pointwise job: a warpgroup's sums leave through shared memory, a piece at a time.
#pragma once

#include "cuda/algorithms/pointwise/finisher.cuh"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/warpgroup.cuh"
#include "cuda/device/wgmma.cuh"

namespace faltung::cuda {

/// What becomes of `Count` neighbours in d that no product reaches.
template <class Element, EpilogueKind Kind, int Count>
__forceinline__ auto gap_bits(const PointwiseArguments& arguments, const Element* at,
                              bool present) {
  Vector<Element, Count> values{};
  if constexpr (Kind.has_beta != 0) {
    values = Vector<Element, Count>::load(at + arguments.old_offset, present);
#pragma unroll
    for (float& value : values.at) value *= arguments.beta;
  } else if constexpr (keeps_zero(static_cast<Activation>(Kind.activation))) {
    return Bits<Count * sizeof(Element)>{};
  }
  return activated_bits<Kind.activation>(values, arguments.slope);
}

template <class Element, PointwiseShape Shape>
class PointwiseOutput {
  using Stored = typename Choice<Shape.writes_partials != 0, float, Element>::Type;
  static constexpr bool is_turned = Shape.d.is_turned != 0;
  static constexpr bool has_beta = Shape.epilogue_kind.has_beta != 0;
  static constexpr bool finishes = Shape.epilogue_kind.finishes_tiles();
  static constexpr int columns = Shape.columns;
  static constexpr int terms = Shape.terms();
  static constexpr int piece = panel_width / sizeof(Stored);
  static constexpr int run = Shape.d.run;
  static constexpr int spread = Shape.d.spread;
  static constexpr int twist = sizeof(Stored) == 4 && !is_turned ? 2 : 1;

 public:
  __forceinline__ PointwiseOutput(const PointwiseArguments& arguments, int warpgroup, char* memory)
      : arguments_(arguments),
        warpgroup_(warpgroup),
        piece_(memory + warpgroup * PointwiseShape::piece_bytes),
        biases_(
            reinterpret_cast<float*>(memory + pointwise_warpgroups * PointwiseShape::piece_bytes) +
            warpgroup * columns * terms),
        finisher_(arguments, warpgroup, memory) {}

  /// And the scales, if there are any.
  struct Biases {
    float at[parts_of(columns, warpgroup_threads)][terms];
  };

  /// This thread's part. They arrive while the products run.
  __forceinline__ Biases fetch_biases(const Job& job) const {
    using Bias = BiasType<Element, Shape.epilogue_kind>;
    const auto* data = static_cast<const Bias*>(arguments_.bias);
    Biases biases;
    int column = job.columns.first + static_cast<int>(threadIdx.x % warpgroup_threads);
#pragma unroll
    for (float (&own)[terms] : biases.at) {
      const bool present = data != nullptr && column < job.columns.end;
      own[0] = Vector<Bias, 1>::load(data + column * arguments_.bias_stride, present).at[0];
      if constexpr (terms > 1)
        own[1] = read_coefficient(arguments_.scale, 0, smaller(column, job.columns.end - 1), 1);
      column += warpgroup_threads;
    }
    return biases;
  }

  /// Brings the old outputs as far as the L2 cache while the products run.
  __forceinline__ void prefetch_old(const Job& job) const {
#pragma unroll 1
    for (int first = 0; first < columns; first += piece) {
      for_each_run(job, first, [&](char*, const Stored* output, bool present) {
        if (present) prefetch_line(output + arguments_.old_offset);
      });
    }
  }

  __forceinline__ void write(const Job& job, const WgmmaSums& sums, const Biases& biases) {
#pragma unroll
    for (int first = 0; first < columns; first += warpgroup_threads) {
      const int column = first + static_cast<int>(threadIdx.x % warpgroup_threads);
      if (column >= columns) continue;
      biases_[column] = biases.at[first / warpgroup_threads][0];
      if constexpr (terms > 1)
        biases_[columns + column] = arguments_.alpha * biases.at[first / warpgroup_threads][1];
    }
    unroll<parts_of(columns, piece)>([&]<int Number> {
      constexpr int first = Number * piece;
      const auto saved = finisher_.load_saved(job, first);
      // A thread overwrites only what it has itself stored from the last piece.
      if constexpr (has_beta) for_each_run(job, first, [&](auto... place) { bring_old(place...); });
      sync_warpgroup(warpgroup_);
      lay_out<first, smaller(piece, columns - first)>(sums);
      sync_warpgroup(warpgroup_);
      if constexpr (finishes) {
        finisher_.template store<Number>(job, piece_, saved);
      } else {
        for_each_run(job, first, [&](auto... place) { store(place...); });
      }
    });
    if constexpr (finishes) finisher_.count(job);
  }

  __forceinline__ PointwiseFinisher<Stored, Shape>& finisher() { return finisher_; }

 private:
  /// Calls `move(shared, output, present)` for this thread's runs of the piece from column `first`.
  template <class Move>
  __forceinline__ void for_each_run(const Job& job, int first, const Move& move) const {
    auto* data = static_cast<Stored*>(const_cast<void*>(arguments_.d.data)) +
                 job.split * arguments_.partial_stride;
    piece_.for_each_run(
        job.matrix<Shape, 2>(arguments_),
        {job.rows.first + warpgroup_ * warpgroup_rows, job.rows.end},
        {job.columns.first + first, job.columns.end},
        [&](char* shared, int offset, bool present) { move(shared, data + offset, present); });
  }

  __forceinline__ void bring_old(char* shared, const Stored* output, bool present) const {
    constexpr int bytes = run * sizeof(Stored);
    const Stored* const from = output + arguments_.old_offset;
    if constexpr (spread == 1) {
      store_shared<bytes>(shared, load_global<bytes>(from, present));
    } else {
      const auto wide = Vector<Stored, spread * run>::load(from, present);
      Vector<Stored, run> old;
#pragma unroll
      for (int i = 0; i < run; ++i) old.at[i] = wide.at[spread * i];
      store_shared<bytes>(shared, old.bits());
    }
  }

  template <int First, int Count>
  __forceinline__ void lay_out(const WgmmaSums& sums) const {
    // All at once, since each wait is behind the last piece's stores.
    Bits<8> biases[Count / 8][terms];
#pragma unroll
    for (int i = 0; i < Count / 8 * terms; ++i) {
      biases[i / terms][i % terms] = load_shared<8>(biases_ + i % terms * columns + First +
                                                    i / terms * 8 + lane_number() % 4 * 2);
    }
#pragma unroll
    for (int column = 0; column < Count; column += 16) {
      Vector<Stored, 8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // The last eight columns may lie past the tile, and are then never stored.
        const int eight = smaller(column / 8 + i / 4, Count / 8 - 1);
        const float scale =
            terms > 1 ? __uint_as_float(biases[eight][terms - 1].at[i % 2]) : arguments_.alpha;
        values.at[i] =
            scale * sums.at[First / 8 + eight][i % 4] + __uint_as_float(biases[eight][0].at[i % 2]);
      }
      if constexpr (has_beta) {
        const auto old = Vector<Stored, 8>::of(take_sixteen(column));
#pragma unroll
        for (int i = 0; i < 8; ++i) values.at[i] += arguments_.beta * old.at[i];
      }
      put_sixteen(activated_bits<Shape.epilogue_kind.activation>(values, arguments_.slope), column);
    }
  }

  static __forceinline__ int row_of_warp() {
    return static_cast<int>(threadIdx.x / warp_size % 4) * 16;
  }

  /// The row that this lane names, of the four matrices from `column` on.
  __forceinline__ char* matrix_row(int column) const {
    const int lane = lane_number();
    return piece_.at(row_of_warp() + lane / 8 % 2 * 8 + (is_turned ? 0 : lane % 8),
                     column + lane / 16 * 8 + (is_turned ? lane % 8 : 0));
  }

  /// Of this lane's eight floats from `column` on.
  __forceinline__ char* place_of(int number, int column) const {
    const int lane = lane_number();
    return piece_.at(row_of_warp() + lane / 4 + number / 2 % 2 * 8,
                     column + number / 4 * 8 + lane % 4 * 2 + number % 2);
  }

  __forceinline__ Bits<8 * sizeof(Stored)> take_sixteen(int column) const {
    Bits<8 * sizeof(Stored)> bits;
    if constexpr (sizeof(Stored) == 2) {
      bits = load_matrices<4, is_turned>(matrix_row(column));
      __syncwarp();
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) bits.at[i] = load_shared<4>(place_of(i, column)).at[0];
    }
    return bits;
  }

  __forceinline__ void put_sixteen(const Bits<8 * sizeof(Stored)>& bits, int column) const {
    if constexpr (sizeof(Stored) == 2) {
      store_matrices<is_turned>(matrix_row(column), bits);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i += is_turned ? 1 : 2) {
        if constexpr (is_turned) {
          store_shared<4>(place_of(i, column), {bits.at[i]});
        } else {
          store_shared<8>(place_of(i, column), {bits.at[i], bits.at[i + 1]});
        }
      }
    }
  }

  __forceinline__ void store(const char* shared, Stored* to, bool present) const {
    constexpr int bytes = run * sizeof(Stored);
    const Bits<bytes> bits = load_shared<bytes>(shared);
    if constexpr (spread == 1) {
      store_global<bytes>(to, bits, present);
    } else {
      auto wide = gap_bits<Stored, Shape.epilogue_kind, spread * run>(arguments_, to, present);
#pragma unroll
      for (int i = 0; i < parts_of(spread * bytes, 4); ++i) {
        if constexpr (sizeof(Stored) == 2) {
          const unsigned half = i % 2 == 0 ? bits.at[i / 2] & 0xffffU : bits.at[i / 2] >> 16U;
          wide.at[i] = (wide.at[i] & 0xffff0000U) | half;
        } else if (i % 2 == 0) {
          wide.at[i] = bits.at[i / 2];
        }
      }
      store_global<spread * bytes>(to, wide, present);
    }
  }

  const PointwiseArguments& arguments_;
  int warpgroup_;
  Panels<Stored, Shape.d, warpgroup_rows, piece, sizeof(Stored), twist> piece_;
  float* biases_;
  PointwiseFinisher<Stored, Shape> finisher_;
};

/// Writes what a stride skips, beside one piece of a job's columns.
template <class Element, PointwiseShape Shape>
__forceinline__ void finish_gaps(const PointwiseArguments& arguments, Span rows, Span columns) {
  constexpr int count = Shape.d.run * Shape.d.spread;
  using Piece =
      Panels<Element, Shape.d, pointwise_rows, panel_width / sizeof(Element), sizeof(Element)>;
#pragma unroll 1
  for (int gap = 0; gap < arguments.gap_count; ++gap) {
    auto* data = static_cast<Element*>(const_cast<void*>(arguments.d.data)) + arguments.gaps[gap];
    Piece(shared_memory<char>())
        .for_each_run(arguments.d, rows, columns, [&](const char*, int offset, bool present) {
          Element* to = data + offset;
          store_global<count * sizeof(Element)>(
              to, gap_bits<Element, Shape.epilogue_kind, count>(arguments, to, present), present);
        });
  }
}

}  // namespace faltung::cuda
