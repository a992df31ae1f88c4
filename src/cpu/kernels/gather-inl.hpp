// Moves a block between a MatrixView and a plain matrix in scratch memory. Compiled once for each
// SIMD target, hence the toggling include guard.
#if defined(FALTUNG_GATHER_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FALTUNG_GATHER_INL
#undef FALTUNG_GATHER_INL
#else
#define FALTUNG_GATHER_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdlib>
#include <span>
#include <type_traits>

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/gemm.hpp"
#include "problem/element.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class Real>
struct Block {
  Real* data;
  Index row_stride;
  Index column_stride;

  Block transposed() const { return {data, column_stride, row_stride}; }
};

/// Rough cycles per element, when moving `count` indices of `space` run by run.
inline double run_cost(const IndexSpace& space, Index count, Index block_stride) {
  const Index stride = std::abs(space.fastest().stride);
  const double per_run =
      12 / static_cast<double>(std::clamp<Index>(space.fastest().extent, 1, count));
  if (stride == 1 && block_stride == 1) return per_run + 0.15;
  return per_run + (stride < 16 ? 1 : 2.5);
}

// The last vector overlaps the one before, and shorter runs use shorter vectors.
template <class Tag, class Real>
HWY_INLINE void copy_contiguous(Tag tag, const Real* from, Real* to, Index count) {
  constexpr auto lanes = static_cast<Index>(hn::MaxLanes(Tag()));
  if (count >= lanes) {
    for (Index at = 0; at < count - lanes; at += lanes) {
      hn::StoreU(hn::LoadU(tag, from + at), tag, to + at);
    }
    hn::StoreU(hn::LoadU(tag, from + count - lanes), tag, to + count - lanes);
  } else if constexpr (lanes > 1) {
    copy_contiguous(hn::Half<Tag>(), from, to, count);
  }
}

template <class Element, class Real>
HWY_INLINE void copy_run(const Element* HWY_RESTRICT from, Index from_stride, Real* HWY_RESTRICT to,
                         Index to_stride, Index count) {
  if (from_stride == 1 && to_stride == 1) {
    if constexpr (std::is_same_v<Element, Real>) {
      copy_contiguous(hn::ScalableTag<Real>(), from, to, count);
    } else {
      for (Index at = 0; at < count; ++at) to[at] = from[at];
    }
  } else if (from_stride == 2 && to_stride == 1) {
    // A constant stride lets the compiler use vector shuffles.
    for (Index at = 0; at < count; ++at) to[at] = from[2 * at];
  } else {
#pragma GCC unroll 4
    for (Index at = 0; at < count; ++at) to[at * to_stride] = from[at * from_stride];
  }
}

HWY_INLINE bool is_inside(Index coordinate, Index limit) {
  return static_cast<std::uint64_t>(coordinate) < static_cast<std::uint64_t>(limit);
}

// Elements that follow each other along the fastest axis of a view's columns.
struct Run {
  Place place;
  Index length;
};

// The part of a run that is not padding.
HWY_INLINE Range clip(const MatrixView& view, const Place& row, const Run& run) {
  const ViewAxis& along = view.columns.fastest();
  for (int axis = 0; axis < 3; ++axis) {
    const bool is_fixed = along.step == 0 || axis != along.spatial;
    if (is_fixed &&
        !is_inside(row.coordinates[axis] + run.place.coordinates[axis], view.limits[axis]))
      return {};
  }
  const Index first = row.coordinates[along.spatial] + run.place.coordinates[along.spatial];
  const Index limit = view.limits[along.spatial];
  Index begin = 0;
  Index end = run.length;
  while (begin < end && !is_inside(first + begin * along.step, limit)) ++begin;
  while (begin < end && !is_inside(first + (end - 1) * along.step, limit)) --end;
  return {begin, end - begin};
}

template <class Tag, class Real>
HWY_INLINE void zero_run(Tag tag, Real* to, Index to_stride, Index count) {
  constexpr auto lanes = static_cast<Index>(hn::MaxLanes(Tag()));
  if (to_stride != 1) {
    for (Index at = 0; at < count; ++at) to[at * to_stride] = 0;
  } else if (count >= lanes) {
    for (Index at = 0; at < count; at += lanes) {
      hn::StoreU(hn::Zero(tag), tag, to + std::min(at, count - lanes));
    }
  } else if constexpr (lanes > 1) {
    zero_run(hn::Half<Tag>(), to, 1, count);
  }
}

// One run in each of `repeats` rows that have their padding in the same places.
template <class Element, class Real>
HWY_INLINE void copy_runs(Block<const Element> from, Block<Real> to, Index repeats, Index length,
                          Range inside) {
  const hn::ScalableTag<Real> tag;
  const Index end = inside.first + inside.count;
  for (Index repeat = 0; repeat < repeats; ++repeat) {
    Real* const row = to.data + repeat * to.row_stride;
    if (inside.first > 0) zero_run(tag, row, to.column_stride, inside.first);
    if (inside.count > 0) {
      copy_run(from.data + repeat * from.row_stride, from.column_stride,
               row + inside.first * to.column_stride, to.column_stride, inside.count);
    }
    if (end < length) zero_run(tag, row + end * to.column_stride, to.column_stride, length - end);
  }
}

template <class Element, class Real>
void gather_by_rows(const MatrixView& view, const Element* source, Range rows, Range columns,
                    Block<Real> block) {
  // Rows that differ only on their slowest axis, such as one tap in every channel, are clipped
  // alike. Copying them together pays for the clipping, and for its branches, once.
  const ViewAxis& slowest = view.rows.slowest();
  const Index period = slowest.step == 0 ? view.rows.size() / slowest.extent : view.rows.size();
  const Index least_repeats = rows.count / period;
  const Index longer_rows = rows.count % period;
  const Index stride = view.columns.fastest().stride;

  // All rows split into the same runs, so those are worked out once, a batch at a time.
  std::array<Run, 64> runs;
  Cursor column(view.columns, columns.first, {});
  for (Index done = 0; done < columns.count;) {
    Real* const batch_start = block.data + done * block.column_stride;
    std::size_t run_count = 0;
    for (; run_count < runs.size() && done < columns.count; ++run_count) {
      runs[run_count] = {column.place(), std::min(column.run_length(), columns.count - done)};
      column.advance(runs[run_count].length);
      done += runs[run_count].length;
    }
    Cursor row(view.rows, rows.first, view.origin);
    for (Index index = 0; index < std::min(period, rows.count); ++index, row.advance(1)) {
      Real* to = batch_start + index * block.row_stride;
      for (const Run& run : std::span(runs).first(run_count)) {
        const Range inside = clip(view, row.place(), run);
        const Index offset = row.place().offset + run.place.offset + inside.first * stride;
        copy_runs<Element, Real>({source + (inside.count > 0 ? offset : 0), slowest.stride, stride},
                                 {to, period * block.row_stride, block.column_stride},
                                 least_repeats + (index < longer_rows ? 1 : 0), run.length, inside);
        to += run.length * block.column_stride;
      }
    }
  }
}

/// Fills `block` with a part of `view`, in whichever direction is cheaper.
template <class Element, class Real>
void gather(const MatrixView& view, const Element* source, Range rows, Range columns,
            Block<Real> block) {
  if (run_cost(view.columns, columns.count, block.column_stride) <=
      run_cost(view.rows, rows.count, block.row_stride)) {
    gather_by_rows(view, source, rows, columns, block);
  } else {
    // NOLINTNEXTLINE(readability-suspicious-call-argument)
    gather_by_rows(view.transposed(), source, columns, rows, block.transposed());
  }
}

template <class Element, class Real>
HWY_INLINE void finish_run(const Epilogue& epilogue, const Real* HWY_RESTRICT sums,
                           Index sum_stride, Block<const Element> bias, Element* HWY_RESTRICT out,
                           Index out_stride, Index count) {
  const auto alpha = static_cast<Real>(epilogue.alpha);
  const auto beta = static_cast<Real>(epilogue.beta);
  const bool is_plain = epilogue.beta == 0 && epilogue.activation == Activation::none && !bias.data;
  if (is_plain && sum_stride == 1 && out_stride == 1) {
    for (Index at = 0; at < count; ++at) out[at] = static_cast<Element>(alpha * sums[at]);
    return;
  }
  for (Index at = 0; at < count; ++at) {
    Real value = alpha * sums[at * sum_stride];
    if (epilogue.beta != 0) value += beta * out[at * out_stride];
    if (bias.data != nullptr) value += bias.data[at * bias.column_stride];
    out[at * out_stride] = static_cast<Element>(activate(epilogue, value));
  }
}

template <class Element, class Real>
void scatter_by_rows(const MatrixView& view, Element* out, Range rows, Range columns,
                     Block<Real> sums, Block<const Element> bias, const Epilogue& epilogue) {
  const Cursor first_column(view.columns, columns.first, {});
  Cursor row(view.rows, rows.first, view.origin);
  for (Index index = 0; index < rows.count; ++index, row.advance(1)) {
    Cursor column = first_column;
    for (Index done = 0; done < columns.count;) {
      const Index length = std::min(column.run_length(), columns.count - done);
      Block<const Element> run_bias = bias;
      if (bias.data != nullptr)
        run_bias.data += index * bias.row_stride + done * bias.column_stride;
      finish_run(epilogue, sums.data + index * sums.row_stride + done * sums.column_stride,
                 sums.column_stride, run_bias, out + (row.place().offset + column.place().offset),
                 view.columns.fastest().stride, length);
      column.advance(length);
      done += length;
    }
  }
}

/// Writes `sums` to a part of `view` through the epilogue. `bias` lines up with `sums`, or is null.
template <class Element, class Real>
void scatter(const MatrixView& view, Element* out, Range rows, Range columns, Block<Real> sums,
             Block<const Element> bias, const Epilogue& epilogue) {
  if (run_cost(view.columns, columns.count, sums.column_stride) <=
      run_cost(view.rows, rows.count, sums.row_stride)) {
    scatter_by_rows(view, out, rows, columns, sums, bias, epilogue);
  } else {
    // NOLINTNEXTLINE(readability-suspicious-call-argument)
    scatter_by_rows(view.transposed(), out, columns, rows, sums.transposed(), bias.transposed(),
                    epilogue);
  }
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
