// Winograd's minimal filtering: polynomials are evaluated at 0, at pairs of opposite nodes and at
// infinity (which an odd size leaves out). A filter is evaluated, the inverse is the transpose of
// that, and the image's transform holds the numerators of Lagrange's basis, whose denominators go
// with the filter.
#include "cpu/kernels/transform.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/winograd.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <class Real>
using Vector = hn::Vec<hn::ScalableTag<Real>>;

// Nodes nearly reciprocal to each other lose fewer bits than the usual 1 and 2.
constexpr double near_node = 0.625;
constexpr double far_node = 1.5;
constexpr double near_square = near_node * near_node;
constexpr double far_square = far_node * far_node;

constexpr double node_of(int size, int pair) {
  if (size == 4) return 1;
  return pair == 0 ? near_node : far_node;
}

template <class Real>
HWY_INLINE Vector<Real> times(double factor, Vector<Real> value) {
  return factor == 1 ? value : hn::Mul(hn::Set(hn::ScalableTag<Real>(), Real(factor)), value);
}

template <class Real>
HWY_INLINE Vector<Real> times_plus(double factor, Vector<Real> value, Vector<Real> addend) {
  if (factor == 1) return hn::Add(value, addend);
  return hn::MulAdd(hn::Set(hn::ScalableTag<Real>(), Real(factor)), value, addend);
}

template <class Real, int Size>
struct ImageLine {
  static constexpr int inputs = Size;
  static constexpr int outputs = Size;

  static HWY_INLINE void apply(const Vector<Real>* in, Vector<Real>* out) {
    if constexpr (Size == 4) {
      out[0] = hn::Sub(in[0], in[2]);
      out[1] = hn::Add(in[2], in[1]);
      out[2] = hn::Sub(in[2], in[1]);
      out[3] = hn::Sub(in[3], in[1]);
    } else {
#pragma GCC unroll 2
      for (int pair = 0; pair < 2; ++pair) {
        const double other = pair == 0 ? far_square : near_square;
        const auto even = times_plus<Real>(-other, in[2], in[4]);
        const auto odd = times_plus<Real>(-other, in[1], in[3]);
        out[2 * pair + 1] = times_plus<Real>(node_of(Size, pair), odd, even);
        out[2 * pair + 2] = times_plus<Real>(-node_of(Size, pair), odd, even);
        const int end = 5 * pair;
        if (end == Size) continue;
        const auto outer = times_plus<Real>(-near_square - far_square, in[pair + 2], in[pair + 4]);
        out[end] = times_plus<Real>(near_square * far_square, in[pair], outer);
      }
    }
  }
};

template <class Real, int Size, int Length>
struct FilterLine {
  static constexpr int inputs = Length;
  static constexpr int outputs = Size;

  static HWY_INLINE void apply(const Vector<Real>* in, Vector<Real>* out) {
    out[0] = times<Real>(Size == 4 ? 1 : 1 / (near_square * far_square), in[0]);
#pragma GCC unroll 2
    for (int pair = 0; pair < (Size - 1) / 2; ++pair) {
      const double node = node_of(Size, pair);
      const double square = node * node;
      const double gap = Size == 4 ? 1 : 2 * square - near_square - far_square;
      const double scale = 1 / (2 * square * gap);
      auto even = in[0];
      auto odd = in[1];
      if constexpr (Length > 2) even = times_plus<Real>(square, in[2], even);
      if constexpr (Length > 3) odd = times_plus<Real>(square, in[3], odd);
      even = times<Real>(scale, even);
      out[2 * pair + 1] = times_plus<Real>(scale * node, odd, even);
      out[2 * pair + 2] = times_plus<Real>(-scale * node, odd, even);
    }
    if constexpr (Size % 2 == 0) out[Size - 1] = in[Length - 1];
  }
};

template <class Real, int Size, int Length>
struct InverseLine {
  static constexpr int inputs = Size;
  static constexpr int outputs = Length;

  static HWY_INLINE void apply(const Vector<Real>* in, Vector<Real>* out) {
    out[0] = in[0];
    if constexpr (Size % 2 == 0) out[Length - 1] = in[Size - 1];
#pragma GCC unroll 2
    for (int pair = 0; pair < (Size - 1) / 2; ++pair) {
      const Vector<Real> terms[] = {hn::Add(in[2 * pair + 1], in[2 * pair + 2]),
                                    hn::Sub(in[2 * pair + 1], in[2 * pair + 2])};
      double power = 1;
#pragma GCC unroll 4
      for (int at = 0; at < Length; ++at, power *= node_of(Size, pair)) {
        const bool is_first = pair == 0 && at > 0 && (at < Length - 1 || Size % 2 == 1);
        out[at] = is_first ? times<Real>(power, terms[at % 2])
                           : times_plus<Real>(power, terms[at % 2], out[at]);
      }
    }
  }
};

template <class Line, class Real>
HWY_INLINE void transform_line(const Real* from, Index from_stride, Real* to, Index to_stride) {
  const hn::ScalableTag<Real> tag;
  Vector<Real> in[Line::inputs];
  Vector<Real> out[Line::outputs];
#pragma GCC unroll 6
  for (int at = 0; at < Line::inputs; ++at) in[at] = hn::LoadU(tag, from + at * from_stride);
  Line::apply(in, out);
#pragma GCC unroll 6
  for (int at = 0; at < Line::outputs; ++at) hn::StoreU(out[at], tag, to + at * to_stride);
}

template <class Real, class Line, bool IsInverse>
void transform_tiles(const TransformJob& job) {
  constexpr auto lanes = static_cast<Index>(hn::MaxLanes(hn::ScalableTag<Real>()));
  const std::array spectrum_strides{job.sizes[1] * job.point_stride, job.point_stride};
  const auto [from_row, from_column] = IsInverse ? spectrum_strides : job.strides;
  const auto [to_row, to_column] = IsInverse ? job.strides : spectrum_strides;
  const auto [outer, inner] = job.vectors;
  const bool is_flat = job.sizes[0] == 1;
  HWY_ALIGN Real half_done[Line::inputs * Line::outputs * lanes];
  for (Index i = 0; i < outer.count; ++i) {
    Real* space = job.space.as<Real>() + i * outer.from;
    Real* spectrum = job.spectrum.as<Real>() + i * outer.to;
    for (Index j = 0; j < inner.count; ++j, space += inner.from, spectrum += inner.to) {
      const Real* const from = IsInverse ? spectrum : space;
      Real* const to = IsInverse ? space : spectrum;
      if (is_flat) {
        transform_line<Line>(from, from_column, to, to_column);
        continue;
      }
#pragma GCC unroll 1
      for (int row = 0; row < Line::inputs; ++row) {
        transform_line<Line>(from + row * from_row, from_column,
                             half_done + row * Line::outputs * lanes, lanes);
      }
#pragma GCC unroll 1
      for (int column = 0; column < Line::outputs; ++column) {
        transform_line<Line>(half_done + column * lanes, Line::outputs * lanes,
                             to + column * to_column, to_row);
      }
    }
  }
}

template <class Real>
void transform_image(const TransformJob& job) {
  if (job.sizes[1] == 4) return transform_tiles<Real, ImageLine<Real, 4>, false>(job);
  if (job.sizes[1] == 5) return transform_tiles<Real, ImageLine<Real, 5>, false>(job);
  transform_tiles<Real, ImageLine<Real, 6>, false>(job);
}

template <class Real, template <class, int, int> class Line, bool IsInverse>
void transform_by_length(const TransformJob& job) {
  if (job.lengths[1] == 2) return transform_tiles<Real, Line<Real, 4, 2>, IsInverse>(job);
  if (job.lengths[1] == 4) return transform_tiles<Real, Line<Real, 6, 4>, IsInverse>(job);
  if (job.sizes[1] == 4) return transform_tiles<Real, Line<Real, 4, 3>, IsInverse>(job);
  if (job.sizes[1] == 5) return transform_tiles<Real, Line<Real, 5, 3>, IsInverse>(job);
  transform_tiles<Real, Line<Real, 6, 3>, IsInverse>(job);
}

template <class Real>
TransformKernels winograd_kernels_of() {
  return {transform_image<Real>, transform_by_length<Real, FilterLine, false>,
          transform_by_length<Real, InverseLine, true>};
}

}  // namespace

TransformKernels describe_winograd(DType dtype) {
  return dtype == DType::f64 ? winograd_kernels_of<double>() : winograd_kernels_of<float>();
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_winograd);

TransformKernels winograd_kernels(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(describe_winograd)(dtype);
}

}  // namespace faltung::cpu
#endif
