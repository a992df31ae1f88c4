// Stores the pieces of a pointwise job, and on the way applies an activation's gradient and sums
// the outputs up. The rows of d are packed pixels then, and a block has the same columns in all its
// jobs.
#pragma once

#include "cuda/algorithms/pointwise/job.cuh"
#include "cuda/device/activation_gradient.cuh"
#include "cuda/device/run_sums.cuh"
#include "cuda/device/warpgroup.cuh"

namespace faltung::cuda {

template <class Element, PointwiseShape Shape>
class PointwiseFinisher {
  static constexpr EpilogueKind kind = Shape.epilogue_kind;
  static constexpr bool is_gradient = kind.saved_tensors != 0;
  static constexpr bool has_statistics = kind.has_statistics();
  static constexpr bool is_by_sample = Shape.finishes_by_sample != 0;
  static constexpr int columns = Shape.columns;
  static constexpr int run = 16 / sizeof(Element);
  static constexpr int piece = panel_width / sizeof(Element);
  static constexpr int pieces = parts_of(columns, piece);
  static constexpr int lanes = piece / run;
  static constexpr int row_step = warpgroup_threads / lanes;
  static constexpr int rounds = warpgroup_rows / row_step;
  using Values = Vector<Element, run>;
  using Saved = SavedRun<Element, Shape.epilogue_kind, run>;
  using Totals = LaneTotals<run, lanes>;

 public:
  struct SavedRuns {
    Saved at[rounds];
  };

  /// `memory` is that of PointwiseOutput.
  __forceinline__ PointwiseFinisher(const PointwiseArguments& arguments, int warpgroup,
                                    char* memory)
      : arguments_(arguments), warpgroup_(warpgroup), memory_(memory) {}

  /// With the block's first job.
  __forceinline__ void begin(const Job& job) const {
    if constexpr (is_gradient) {
      if constexpr (!is_by_sample) fill_table(job);
      prefetch(job);
    }
  }

  /// With each job, if it goes by sample.
  __forceinline__ void begin_again(const Job& job) {
    sync_warpgroup(warpgroup_);
    if constexpr (is_gradient) fill_table(job);
    rows_ = 0;
#pragma unroll
    for (auto& total : totals_) total = {};
  }

  /// Brings what a job will read as far as the L2 cache, two threads to a row.
  __forceinline__ void prefetch(const Job& job) const {
    const int row = first_row(job) + thread() / 2;
#pragma unroll
    for (int first = 0; first < columns; first += 2 * piece) {
      const int column = job.columns.first + first + thread() % 2 * piece;
      if (row >= job.rows.end || column >= job.columns.end) continue;
      Saved::prefetch(arguments_.saved, output_at(row, column));
      if constexpr (Shape.epilogue_kind.has_beta != 0)
        prefetch_line(output_at(row, column) + arguments_.old_offset);
    }
  }

  /// For the piece from column `first`.
  __forceinline__ SavedRuns load_saved(const Job& job, int first) const {
    SavedRuns saved;
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int row = first_row(job) + own_row(round);
      const int column = job.columns.first + first + own_column();
      saved.at[round] = Saved::load(arguments_.saved, output_at(row, column),
                                    row < job.rows.end && column < job.columns.end);
    }
    return saved;
  }

  template <int Number, class Piece>
  __forceinline__ void store(const Job& job, const Piece& from, const SavedRuns& saved) {
    const int in_job = Number * piece + own_column();
    const bool has_columns = job.columns.first + in_job < job.columns.end;
    const SavedNorm<run> norm = norm_of(has_columns ? in_job : 0, has_columns, from);
    RunSums<run> sums;
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int row = first_row(job) + own_row(round);
      if (!has_columns || row >= job.rows.end) continue;
      Bits<16> bits = load_shared<16>(from.at(own_row(round), own_column()));
      if constexpr (is_gradient)
        bits = saved.at[round].gradient_bits(Values::of(bits), norm, arguments_.slope);
      store_global<16>(output_at(row, job.columns.first + in_job), bits);
      const Values distances = (is_gradient ? saved.at[round] : Saved{bits, {}}).distances(norm);
      sums.add(is_gradient ? Values::of(bits) : distances, distances);
    }
    if constexpr (Shape.epilogue_kind.has_moments != 0) {
      Totals::gather(sums.sums);
      Totals::gather(sums.products);
#pragma unroll
      for (int i = 0; i < Totals::kept; ++i) {
        totals_[Number].sums[i] += sums.sums[i];
        totals_[Number].products[i] += sums.products[i];
      }
    }
  }

  /// Once all of a job's pieces are stored.
  __forceinline__ void count(const Job& job) {
    const int rows = job.rows.end - first_row(job);
    rows_ += rows < 0 ? 0 : smaller(rows, warpgroup_rows);
  }

  /// With any of the block's jobs, or by sample with each. The warps' totals meet in the memory of
  /// the piece.
  __forceinline__ void leave(const Job& job) const {
    constexpr int warps = warpgroup_threads / warp_size;
    auto* const of_warps =
        reinterpret_cast<Words<float, 2>*>(memory_ + warpgroup_ * PointwiseShape::piece_bytes);
    sync_warpgroup(warpgroup_);
#pragma unroll
    for (int i = 0; i < pieces * Totals::kept; ++i) {
      const auto& own = totals_[i / Totals::kept];
      const int column =
          i / Totals::kept * piece + own_column() + Totals::first() + i % Totals::kept;
      of_warps[thread() / warp_size * pieces * piece + column] = {own.sums[i % Totals::kept],
                                                                  own.products[i % Totals::kept]};
    }
    sync_warpgroup(warpgroup_);
    const Index tile = is_by_sample ? job.row_tile : blockIdx.x / arguments_.column_tiles.value;
    const Index slot = tile * pointwise_warpgroups + warpgroup_;
    for (int column = thread(); column < job.columns.end - job.columns.first;
         column += warpgroup_threads) {
      Moments total{};
#pragma unroll
      for (int warp = 0; warp < warps; ++warp) {
        const Words<float, 2> one = of_warps[warp * pieces * piece + column];
        total = {total.sum + one.at[0], total.squares + one.at[1]};
      }
      const float pivot = has_statistics && rows_ > 0 ? table()[column] : 0;
      arguments_.moments.at(is_by_sample ? job.sample : 0, job.columns.first + column, slot) =
          moments_around(pivot, rows_, total.sum, total.squares);
    }
  }

 private:
  static __forceinline__ int thread() { return static_cast<int>(threadIdx.x % warpgroup_threads); }
  static __forceinline__ int own_row(int round) { return round * row_step + thread() / lanes; }
  static __forceinline__ int own_column() { return thread() % lanes * run; }
  __forceinline__ int first_row(const Job& job) const {
    return job.rows.first + warpgroup_ * warpgroup_rows;
  }

  __forceinline__ Element* output_at(int row, int column) const {
    return static_cast<Element*>(const_cast<void*>(arguments_.d.data)) +
           Index{row} * arguments_.d.walks[1].count + column;
  }

  __forceinline__ float* table() const {
    constexpr int offset = Shape.output_bytes();
    constexpr int floats = Shape.finisher_floats();
    return reinterpret_cast<float*>(memory_ + offset) + warpgroup_ * floats;
  }

  __forceinline__ void fill_table(const Job& job) const {
    for (int column = thread(); column < job.columns.end - job.columns.first;
         column += warpgroup_threads) {
      const auto norm =
          SavedNorm<1>::load(arguments_.saved, job.sample, job.columns.first + column);
      table()[column] = norm.means.at[0];
      table()[columns + column] = norm.scales.at[0];
      table()[2 * columns + column] = norm.shifts.at[0];
    }
  }

  __forceinline__ Vector<float, run> in_table(int first) const {
    Vector<float, run> values;
#pragma unroll
    for (int at = 0; at < run; at += 4) {
      const auto four = Vector<float, 4>::of(load_shared<16>(table() + first + at));
#pragma unroll
      for (int i = 0; i < 4; ++i) values.at[at + i] = four.at[i];
    }
    return values;
  }

  // Statistics take the warpgroup's first row as their pivots, so that a mean far from zero costs
  // no accuracy. Those stand in the place of the means.
  template <class Piece>
  __forceinline__ SavedNorm<run> norm_of(int column, bool has_columns, const Piece& from) const {
    if constexpr (is_gradient)
      return {in_table(column), in_table(columns + column), in_table(2 * columns + column)};
    SavedNorm<run> norm{};
    if (rows_ > 0) {
      norm.means = in_table(column);
      return norm;
    }
    const Values first = Values::of(load_shared<16>(from.at(0, own_column())));
#pragma unroll
    for (int i = 0; i < run; ++i) {
      norm.means.at[i] = first.at[i];
      if (thread() < lanes && has_columns) table()[column + i] = first.at[i];
    }
    return norm;
  }

  const PointwiseArguments& arguments_;
  int warpgroup_;
  char* memory_;
  int rows_ = 0;
  RunSums<Totals::kept> totals_[pieces];
};

}  // namespace faltung::cuda
