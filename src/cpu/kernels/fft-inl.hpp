// A complex Fourier transform of one signal in each lane.
#if defined(FALTUNG_FFT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FALTUNG_FFT_INL
#undef FALTUNG_FFT_INL
#else
#define FALTUNG_FFT_INL
#endif

#include <hwy/highway.h>

#include "cpu/kernels/roots.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class Real>
struct Complex {
  using Tag = hn::ScalableTag<Real>;
  static constexpr auto lanes = static_cast<Index>(hn::MaxLanes(Tag()));

  hn::Vec<Tag> real;
  hn::Vec<Tag> imaginary;

  static HWY_INLINE Complex load(const Real* from) {
    return {hn::Load(Tag(), from), hn::Load(Tag(), from + lanes)};
  }
  HWY_INLINE void store(Real* to) const {
    hn::Store(real, Tag(), to);
    hn::Store(imaginary, Tag(), to + lanes);
  }

  HWY_INLINE Complex plus(Complex other) const {
    return {hn::Add(real, other.real), hn::Add(imaginary, other.imaginary)};
  }
  HWY_INLINE Complex minus(Complex other) const {
    return {hn::Sub(real, other.real), hn::Sub(imaginary, other.imaginary)};
  }
  HWY_INLINE Complex times(double factor) const {
    const auto wide = hn::Set(Tag(), Real(factor));
    return {hn::Mul(real, wide), hn::Mul(imaginary, wide)};
  }
  /// Adds i times `other`, or else subtracts that.
  template <bool Adds>
  HWY_INLINE Complex with_i_times(Complex other) const {
    if (Adds) return {hn::Sub(real, other.imaginary), hn::Add(imaginary, other.real)};
    return {hn::Add(real, other.imaginary), hn::Sub(imaginary, other.real)};
  }
  /// Times the root at that address, or its conjugate.
  template <bool Back>
  HWY_INLINE Complex turned(const Real* root) const {
    return turned<Back>(Complex{hn::Set(Tag(), root[0]), hn::Set(Tag(), root[1])});
  }
  template <bool Back>
  HWY_INLINE Complex turned(Complex root) const {
    const auto cosine = root.real;
    const auto sine = root.imaginary;
    const auto first = hn::Mul(real, cosine);
    const auto second = hn::Mul(imaginary, cosine);
    if (Back) return {hn::MulAdd(imaginary, sine, first), hn::NegMulAdd(real, sine, second)};
    return {hn::NegMulAdd(imaginary, sine, first), hn::MulAdd(real, sine, second)};
  }
};

template <bool Back, int Radix, class Real>
HWY_INLINE void butterfly(Complex<Real>* at) {
  const Complex<Real> first = at[0];
  if constexpr (Radix == 2) {
    at[0] = first.plus(at[1]);
    at[1] = first.minus(at[1]);
  } else if constexpr (Radix == 3) {
    const auto sum = at[1].plus(at[2]);
    const auto middle = first.minus(sum.times(0.5));
    const auto side = at[1].minus(at[2]).times(0.8660254037844386467637);  // sin(60 degrees)
    at[0] = first.plus(sum);
    at[1] = middle.template with_i_times<Back>(side);
    at[2] = middle.template with_i_times<!Back>(side);
  } else {
    const auto even_sum = first.plus(at[2]);
    const auto even_gap = first.minus(at[2]);
    const auto odd_sum = at[1].plus(at[3]);
    const auto odd_gap = at[1].minus(at[3]);
    at[0] = even_sum.plus(odd_sum);
    at[1] = even_gap.template with_i_times<Back>(odd_gap);
    at[2] = even_sum.minus(odd_sum);
    at[3] = even_gap.template with_i_times<!Back>(odd_gap);
  }
}

// Complex vectors, `stride` apart. Successive roots of unity of order `length` are `root_stride`
// apart.
template <class Real>
struct Signal {
  Real* data;
  Index length;
  Index stride;
  const Real* roots;
  Index root_stride;
};

template <bool Back, int Radix, bool Turns, class Real>
HWY_INLINE void combine(Real* data, Index stride, const Real* roots, Index root_stride) {
  Complex<Real> values[Radix];
#pragma GCC unroll 4
  for (int at = 0; at < Radix; ++at) {
    values[at] = Complex<Real>::load(data + at * stride);
    if (Back && Turns && at > 0) {
      values[at] = values[at].template turned<Back>(roots + at * root_stride);
    }
  }
  butterfly<Back, Radix>(values);
#pragma GCC unroll 4
  for (int at = 0; at < Radix; ++at) {
    if (!Back && Turns && at > 0) {
      values[at] = values[at].template turned<Back>(roots + at * root_stride);
    }
    values[at].store(data + at * stride);
  }
}

// One step of Cooley and Tukey's, on every block of that length.
template <bool Back, int Radix, class Real>
void combine_blocks(const Signal<Real>& signal, Index block, Index root_stride) {
  const auto [data, length, stride, roots, unused] = signal;
  const Index part = block / Radix;
  for (Index start = 0; start < length; start += block) {
    combine<Back, Radix, false>(data + start * stride, part * stride, roots, 0);
    for (Index at = 1; at < part; ++at) {
      combine<Back, Radix, true>(data + (start + at) * stride, part * stride, roots,
                                 at * root_stride);
    }
  }
}

// In place. The frequencies come out in a scrambled order, which the way back expects.
template <bool Back, class Real>
void transform_signal(const Signal<Real>& signal, Index block, Index root_stride) {
  if (block == 1) return;
  const int radix = radix_for(block);
  const Index part = radix == 3 ? block / 3 : block >> (radix / 2);
  if (Back) transform_signal<Back>(signal, part, root_stride * radix);
  if (radix == 2) combine_blocks<Back, 2>(signal, block, root_stride);
  if (radix == 3) combine_blocks<Back, 3>(signal, block, root_stride);
  if (radix == 4) combine_blocks<Back, 4>(signal, block, root_stride);
  if (!Back) transform_signal<Back>(signal, part, root_stride * radix);
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
