#include "cpu/kernels/multiply.hpp"

#include <algorithm>
#include <utility>

#include "problem/checked.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/multiply.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int most_sums = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 12 : 24;
constexpr int most_rows = 9;
constexpr int most_vectors = 8;
// The right factor's part in one pass over the rows stays in L1.
constexpr Index strip_bytes = Index{20} * 1024;

// Besides its sums, a tile needs a general register for the address of each row and column.
constexpr int rows_beside(int vectors) {
  if (vectors > 4) return vectors == most_vectors ? 1 : 0;
  return vectors == 1 ? most_rows : std::min(6, most_sums / vectors);
}

// For a product whose factors are in the cache, which a prefetch would slow by some percent.
struct NoLookahead {
  void advance() {}
};

template <class Real, bool Lanewise, int Rows, int Vectors, class Ahead>
HWY_INLINE void multiply_tile(const Multiplication& job, const Real* left, const Real* right,
                              Real* sums, const Offsets* rows, const Offsets* columns,
                              Ahead& ahead) {
  const hn::ScalableTag<Real> tag;
  using Vector = hn::Vec<decltype(tag)>;
  const Real* row_starts[Rows];
  const Real* column_starts[Vectors];
  Vector tile[Rows][Vectors];
#pragma GCC unroll 32
  for (int at = 0; at < Rows * Vectors; ++at) {
    const int row = at / Vectors;
    const int column = at % Vectors;
    // Opaque addresses stay in registers. GCC would otherwise add each one up again at every step.
    if (column == 0) asm("" : "=r"(row_starts[row]) : "0"(left + rows[row].from));
    if (row == 0) asm("" : "=r"(column_starts[column]) : "0"(right + columns[column].from));
    if (!Lanewise) prefetch_to_write(sums + rows[row].to + columns[column].to);
    tile[row][column] = hn::Zero(tag);
  }
  for (const auto [to_left, to_right] : job.steps) {
    // The shorter side of the tile waits in registers while the longer one passes by.
    constexpr bool holds_rows = Rows < Vectors;
    ahead.advance();
    Vector factors[Rows];
    Vector strip[Vectors];
#pragma GCC unroll 32
    for (int at = 0; at < Rows * Vectors; ++at) {
      const int row = holds_rows ? at % Rows : at / Vectors;
      const int column = holds_rows ? at / Rows : at % Vectors;
      const Real* const factor = row_starts[row] + to_left;
      if (column == 0) factors[row] = Lanewise ? hn::LoadU(tag, factor) : hn::Set(tag, *factor);
      if (row == 0) strip[column] = hn::LoadU(tag, column_starts[column] + to_right);
      tile[row][column] = hn::MulAdd(factors[row], strip[column], tile[row][column]);
    }
  }
  // Adding the old sums last hides their load, and keeps the error of a long reduction small.
  const bool accumulates = job.accumulates;
#pragma GCC unroll 32
  for (int at = 0; at < Rows * Vectors; ++at) {
    Real* const to = sums + rows[at / Vectors].to + columns[at % Vectors].to;
    const Vector sum = tile[at / Vectors][at % Vectors];
    hn::StoreU(accumulates ? hn::Add(sum, hn::LoadU(tag, to)) : sum, tag, to);
  }
}

// The job has a multiple of this many rows, and of this many columns.
template <class Real, bool Lanewise, int Rows, int Vectors, class Ahead>
HWY_NOINLINE Ahead multiply_tiles(const Multiplication& job, Ahead ahead) {
  for (Index repeat = 0; repeat < job.repeats.count; ++repeat) {
    for (std::size_t row = 0; row < job.rows.size(); row += Rows) {
      for (std::size_t column = 0; column < job.columns.size(); column += Vectors) {
        multiply_tile<Real, Lanewise, Rows, Vectors>(
            job, job.left.as<Real>() + repeat * job.repeats.left,
            job.right.as<Real>() + repeat * job.repeats.right,
            job.sums.as<Real>() + repeat * job.repeats.sums, &job.rows[row], &job.columns[column],
            ahead);
      }
    }
  }
  return ahead;
}

template <class Real, bool Lanewise, int Rows, int Vectors>
void multiply_strip(const Multiplication& job, Lookahead& ahead) {
  // Any other tile has no load to spare.
  if constexpr (!Lanewise && Rows > 2 && Vectors > 1 && Rows * Vectors >= 8) {
    if (ahead.step != 0) {
      ahead = multiply_tiles<Real, Lanewise, Rows, Vectors>(job, ahead);
      return;
    }
  }
  multiply_tiles<Real, Lanewise, Rows, Vectors>(job, NoLookahead());
}

using StripKernel = void (*)(const Multiplication&, Lookahead&);

template <class Real, bool Lanewise, int Rows, int Vectors>
constexpr StripKernel strip_kernel() {
  if constexpr (Rows > rows_beside(Vectors)) {
    return nullptr;
  } else {
    return multiply_strip<Real, Lanewise, Rows, Vectors>;
  }
}

template <class Real, bool Lanewise, int... Shapes>
constexpr auto strip_table(std::integer_sequence<int, Shapes...> /*shapes*/) {
  return std::array{
      strip_kernel<Real, Lanewise, Shapes % most_rows + 1, Shapes / most_rows + 1>()...};
}

// The fewer the rows, the wider the tile has to be to keep the units busy.
template <bool Lanewise>
Index vectors_for(Index rows, Index columns) {
  if (rows == 1 && columns >= most_vectors) return most_vectors;
  // Lanewise rows are as dear to load as columns, which makes a squarer tile better.
  const Index widest = Lanewise ? 4 : std::min<Index>(4, most_sums / std::min<Index>(rows, 6));
  return columns == 3 ? 3 : std::min(widest, columns);
}

void multiply_rows(Multiplication job, Index vectors, const StripKernel* by_rows,
                   Lookahead& ahead) {
  const std::span rows = job.rows;
  const std::size_t height = rows_beside(static_cast<int>(vectors));
  const std::size_t whole = rows.size() / height * height;
  // One or two rows alone would wait on their own sums, so they share the last tile's.
  const std::size_t rest = rows.size() - whole;
  const bool shares = whole > 0 && rest > 0 && 2 * rest < height;
  const std::size_t ends[] = {shares ? whole - height : whole,
                              shares ? whole - (height - rest) / 2 : whole, rows.size()};
  for (std::size_t done = 0; const std::size_t end : ends) {
    job.rows = rows.subspan(done, end - done);
    if (end > done) by_rows[std::min(height, end - done) - 1](job, ahead);
    done = end;
  }
}

template <class Real, bool Lanewise>
void multiply(const Multiplication& whole) {
  static constexpr auto strips =
      strip_table<Real, Lanewise>(std::make_integer_sequence<int, most_rows * most_vectors>());
  const Index rows = std::ssize(whole.rows);
  const Index columns = std::ssize(whole.columns);
  const Index depth = std::ssize(whole.steps);
  const Index step_bytes =
      vectors_for<Lanewise>(rows, columns) * std::max<Index>(HWY_MAX_BYTES, 32);
  const Index stages =
      ceil_div(depth, std::clamp<Index>(strip_bytes / step_bytes, 128, most_chain));
  const Index stage_depth = stages == 0 ? 0 : ceil_div(depth, stages);
  // With one tile of rows there is nothing to keep in the cache, and a call for each is too dear.
  const Index together = rows <= 6 && stages <= 1 ? whole.repeats.count : 1;

  const Index all_steps = whole.repeats.count * depth * ceil_div<Index>(rows, 6) *
                          ceil_div(columns, vectors_for<Lanewise>(rows, columns));
  const Index ahead_step =
      whole.next.count == 0 ? 0 : std::min(line_bytes, ceil_div(whole.next.count, all_steps));
  Lookahead ahead{whole.next.address, std::uintptr_t(ahead_step)};

  Multiplication job = whole;
  job.repeats.count = together;
  for (Index repeat = 0; repeat < whole.repeats.count; repeat += together) {
    job.left = whole.left + repeat * whole.repeats.left;
    job.right = whole.right + repeat * whole.repeats.right;
    job.sums = whole.sums + repeat * whole.repeats.sums;
    for (Index done = 0; done < depth || done == 0; done += std::max<Index>(stage_depth, 1)) {
      job.steps = whole.steps.subspan(done, std::min(stage_depth, depth - done));
      job.accumulates = whole.accumulates || done > 0;
      for (Index column = 0; column < columns; column += std::ssize(job.columns)) {
        const Index vectors = vectors_for<Lanewise>(rows, columns - column);
        // The last columns may make a tile of another width.
        const Index tiles = whole.goes_by_rows
                                ? std::max<Index>(1, (columns - column) / vectors -
                                                         (columns - column) % vectors % 2)
                                : 1;
        job.columns = whole.columns.subspan(column, tiles * vectors);
        multiply_rows(job, vectors, &strips[(vectors - 1) * most_rows], ahead);
      }
    }
  }
}

template <class Real>
MultiplyKernels multiply_kernels_of() {
  return {static_cast<Index>(hn::MaxLanes(hn::ScalableTag<Real>())), most_sums / 6,
          multiply<Real, false>, multiply<Real, true>};
}

}  // namespace

MultiplyKernels describe_products(DType dtype) {
  return dtype == DType::f64 ? multiply_kernels_of<double>() : multiply_kernels_of<float>();
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_products);

MultiplyKernels multiply_kernels(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(describe_products)(dtype);
}

}  // namespace faltung::cpu
#endif
