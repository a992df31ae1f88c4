// The end of a pointwise job: a team's sums leave through shared memory, a piece at a time.
#pragma once

#include "cuda/kernels/panels.cuh"
#include "cuda/kernels/team.cuh"
#include "cuda/kernels/wide_product.cuh"

namespace faltung::cuda {

struct Job {
  __forceinline__ Job(const PointwiseArguments& arguments, unsigned number, int width)
      : split(number),
        columns(span(take(split, arguments.column_tiles), width, arguments.b.walks[0])),
        rows(span(take(split, arguments.row_tiles), pointwise_rows, arguments.a.walks[0])),
        sum(span(static_cast<int>(split), arguments.split_depth, arguments.a.walks[1])) {}

  static __forceinline__ Span span(int tile, int size, const Walk& walk) {
    return {tile * size, smaller((tile + 1) * size, walk.count)};
  }

  unsigned split;
  Span columns;
  Span rows;
  Span sum;
};

template <bool IsFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

template <class Element, PointwiseShape Shape>
class PointwiseOutput {
  using Stored = typename Choice<Shape.leaves_shares != 0, float, Element>::Type;
  static constexpr bool is_turned = Shape.d.is_turned != 0;
  static constexpr int columns = Shape.columns;
  static constexpr int piece = panel_width / sizeof(Stored);
  static constexpr int run = Shape.d.run;
  static constexpr int spread = Shape.d.spread;
  static constexpr int twist = sizeof(Stored) == 4 && !is_turned ? 2 : 1;

 public:
  __forceinline__ PointwiseOutput(const PointwiseArguments& arguments, int team, char* memory)
      : arguments_(arguments),
        team_(team),
        piece_(memory + team * PointwiseShape::piece_bytes),
        biases_(reinterpret_cast<float*>(memory + pointwise_teams * PointwiseShape::piece_bytes) +
                team * columns) {}

  using Biases = Words<float, parts_of(columns, team_threads)>;

  /// This thread's part. They arrive while the products run.
  __forceinline__ Biases fetch_biases(const Job& job) const {
    const auto* data = static_cast<const Element*>(arguments_.bias);
    Biases biases;
    int column = job.columns.first + static_cast<int>(threadIdx.x % team_threads);
#pragma unroll
    for (float& bias : biases.at) {
      const bool present = data != nullptr && column < job.columns.end;
      bias = Vector<Element, 1>::load(data + column * arguments_.bias_stride, present).at[0];
      column += team_threads;
    }
    return biases;
  }

  __forceinline__ void write(const Job& job, const WideSums& sums, const Biases& biases) const {
#pragma unroll
    for (int first = 0; first < columns; first += team_threads) {
      const int column = first + static_cast<int>(threadIdx.x % team_threads);
      if (column < columns) biases_[column] = biases.at[first / team_threads];
    }
    auto* data = static_cast<Stored*>(const_cast<void*>(arguments_.d.data)) +
                 job.split * arguments_.share_stride;
    unroll<parts_of(columns, piece)>([&]<int Number> {
      constexpr int first = Number * piece;
      sync_team(team_);
      lay_out<first, smaller(piece, columns - first)>(sums);
      sync_team(team_);
      piece_.for_each_run(arguments_.d, {job.rows.first + team_ * team_rows, job.rows.end},
                          {job.columns.first + first, job.columns.end},
                          [&](const char* shared, int offset, bool present) {
                            store(shared, data + offset, present);
                          });
    });
  }

 private:
  template <int First, int Count>
  __forceinline__ void lay_out(const WideSums& sums) const {
    // All at once, since each wait is behind the last piece's stores.
    Bits<8> biases[Count / 8];
#pragma unroll
    for (int eight = 0; eight < Count / 8; ++eight)
      biases[eight] = load_shared<8>(biases_ + First + 8 * eight + lane_number() % 4 * 2);
#pragma unroll
    for (int column = 0; column < Count; column += 16) {
      Vector<Stored, 8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // The last eight columns may lie past the tile, and are then never stored.
        const int eight = smaller(column / 8 + i / 4, Count / 8 - 1);
        values.at[i] = arguments_.alpha * sums.at[First / 8 + eight][i % 4] +
                       __uint_as_float(biases[eight].at[i % 2]);
      }
      put_sixteen(activated_bits<Shape.activation>(values), column);
    }
  }

  __forceinline__ void put_sixteen(const Bits<8 * sizeof(Stored)>& bits, int column) const {
    const int lane = lane_number();
    const int row = static_cast<int>(threadIdx.x / warp_size % 4) * 16;
    if constexpr (sizeof(Stored) == 2) {
      store_matrices<is_turned>(piece_.at(row + lane / 8 % 2 * 8 + (is_turned ? 0 : lane % 8),
                                          column + lane / 16 * 8 + (is_turned ? lane % 8 : 0)),
                                bits);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i += is_turned ? 1 : 2) {
        char* to =
            piece_.at(row + lane / 4 + i / 2 % 2 * 8, column + i / 4 * 8 + lane % 4 * 2 + i % 2);
        if constexpr (is_turned) {
          store_shared<4>(to, {bits.at[i]});
        } else {
          store_shared<8>(to, {bits.at[i], bits.at[i + 1]});
        }
      }
    }
  }

  __forceinline__ void store(const char* shared, Stored* to, bool present) const {
    constexpr int bytes = run * sizeof(Stored);
    const Bits<bytes> bits = load_shared<bytes>(shared);
    Bits<spread * bytes> wide{};
#pragma unroll
    for (int i = 0; i < parts_of(spread * bytes, 4); ++i) {
      if constexpr (spread == 1) {
        wide.at[i] = bits.at[i];
      } else if constexpr (sizeof(Stored) == 2) {
        wide.at[i] = i % 2 == 0 ? bits.at[i / 2] & 0xffffU : bits.at[i / 2] >> 16U;
      } else {
        wide.at[i] = i % 2 == 0 ? bits.at[i / 2] : 0;
      }
    }
    store_global<spread * bytes>(to, wide, present);
  }

  const PointwiseArguments& arguments_;
  int team_;
  Panels<Stored, Shape.d, team_rows, piece, sizeof(Stored), twist> piece_;
  float* biases_;
};

/// Zeroes what a stride skips, beside one piece of a job's columns.
template <class Element, PointwiseShape Shape>
__forceinline__ void zero_gaps(const PointwiseArguments& arguments, Span rows, Span columns) {
  constexpr int bytes = sizeof(Element) * Shape.d.run * Shape.d.spread;
  using Piece =
      Panels<Element, Shape.d, pointwise_rows, panel_width / sizeof(Element), sizeof(Element)>;
#pragma unroll 1
  for (int gap = 0; gap < arguments.gap_count; ++gap) {
    auto* data = static_cast<Element*>(const_cast<void*>(arguments.d.data)) + arguments.gaps[gap];
    Piece(shared_memory<char>())
        .for_each_run(arguments.d, rows, columns, [&](const char*, int offset, bool present) {
          store_global<bytes>(data + offset, {}, present);
        });
  }
}

}  // namespace faltung::cuda
