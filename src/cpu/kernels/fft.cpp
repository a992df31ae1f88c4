// Fourier transforms of real tiles, one signal in each lane. FFT libraries transform one signal at
// a time and sort its frequencies, and a convolution needs neither.
//
// A row is evaluated where x^width = -1. Folding its second half into the imaginary part makes that
// a complex transform of half the length, with no pass to untangle it. What wraps around changes
// its sign, which does not matter, since it is either zero or dropped. Each complex product is then
// spelled as three real ones, so that the points multiply just as Winograd's do.
#include "cpu/kernels/transform.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/fft.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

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
    const auto cosine = hn::Set(Tag(), root[0]);
    const auto sine = hn::Set(Tag(), root[1]);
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
  const int radix = block % 3 == 0 ? 3 : (block % 4 == 0 ? 4 : 2);
  const Index part = radix == 3 ? block / 3 : block >> (radix / 2);
  if (Back) transform_signal<Back>(signal, part, root_stride * radix);
  if (radix == 2) combine_blocks<Back, 2>(signal, block, root_stride);
  if (radix == 3) combine_blocks<Back, 3>(signal, block, root_stride);
  if (radix == 4) combine_blocks<Back, 4>(signal, block, root_stride);
  if (!Back) transform_signal<Back>(signal, part, root_stride * radix);
}

template <class Real>
class Plane {
 public:
  explicit Plane(const TransformJob& job)
      : job_(job), height_(job.sizes[0]), half_width_(job.sizes[1] / 2) {}

  template <bool IsFilter>
  void forward(const Real* space, Real* spectrum) const {
    for (Index y = 0; y < height_; ++y) {
      if (y < job_.lengths[0]) {
        fold_row(space + y * job_.strides[0], y);
        run<false>(row(y));
      } else {
        for (Index x = 0; x < half_width_; ++x) Value{zero(), zero()}.store(at(y, x));
      }
    }
    const Index step = job_.point_stride;
    for (Index x = 0; x < half_width_; ++x) {
      if (height_ > 1) run<false>(column(x));
      for (Index y = 0; y < height_; ++y, spectrum += 3 * step) {
        const auto [real, imaginary] = Value::load(at(y, x));
        const auto sum = hn::Add(real, imaginary);
        hn::Store(IsFilter ? real : sum, Tag(), spectrum);
        hn::Store(IsFilter ? hn::Sub(imaginary, real) : imaginary, Tag(), spectrum + step);
        hn::Store(IsFilter ? sum : real, Tag(), spectrum + 2 * step);
      }
    }
  }

  void inverse(Real* space, const Real* spectrum) const {
    const Index step = job_.point_stride;
    for (Index x = 0; x < half_width_; ++x) {
      for (Index y = 0; y < height_; ++y, spectrum += 3 * step) {
        const auto shared = hn::Load(Tag(), spectrum);
        Value{hn::Add(shared, hn::Load(Tag(), spectrum + step)),
              hn::Sub(shared, hn::Load(Tag(), spectrum + 2 * step))}
            .store(at(y, x));
      }
      if (height_ > 1) run<true>(column(x));
    }
    for (Index y = 0; y < job_.lengths[0]; ++y) {
      run<true>(row(y));
      unfold_row(space + y * job_.strides[0], y);
    }
  }

 private:
  using Value = Complex<Real>;
  using Tag = hn::ScalableTag<Real>;

  static HWY_INLINE auto zero() { return hn::Zero(Tag()); }

  template <bool Back>
  static void run(const Signal<Real>& signal) {
    transform_signal<Back>(signal, signal.length, signal.root_stride);
  }

  // The spare value in each row keeps a column from crowding into a few sets of the cache.
  Index pitch() const { return (half_width_ | 1) * 2 * Value::lanes; }
  Real* at(Index y, Index x) const {
    return job_.scratch.as<Real>() + y * pitch() + x * 2 * Value::lanes;
  }
  const Real* roots(int axis) const { return job_.roots[axis].as<Real>(); }
  Signal<Real> row(Index y) const { return {at(y, 0), half_width_, 2 * Value::lanes, roots(1), 8}; }
  Signal<Real> column(Index x) const { return {at(0, x), height_, pitch(), roots(0), 4}; }

  void fold_row(const Real* from, Index y) const {
    const Index length = job_.lengths[1];
    const Index stride = job_.strides[1];
    const Signal<Real> to = row(y);
    for (Index x = 0; x < to.length; ++x) {
      const Index partner = x + to.length;
      const Value folded{x < length ? hn::LoadU(Tag(), from + x * stride) : zero(),
                         partner < length ? hn::LoadU(Tag(), from + partner * stride) : zero()};
      folded.template turned<true>(to.roots + 2 * x).store(to.data + x * to.stride);
    }
  }

  void unfold_row(Real* to, Index y) const {
    const Index length = job_.lengths[1];
    const Index stride = job_.strides[1];
    const Signal<Real> from = row(y);
    const double scale = 1 / static_cast<double>(height_ * half_width_);
    for (Index x = 0; x < from.length && x < length; ++x) {
      const Index partner = x + from.length;
      const Value value = Value::load(from.data + x * from.stride)
                              .template turned<false>(from.roots + 2 * x)
                              .times(scale);
      hn::StoreU(value.real, Tag(), to + x * stride);
      if (partner < length) hn::StoreU(value.imaginary, Tag(), to + partner * stride);
    }
  }

  const TransformJob& job_;
  Index height_;
  Index half_width_;
};

template <class Real, auto Transform>
void transform_tiles(const TransformJob& job) {
  const Plane<Real> plane(job);
  const auto [outer, inner] = job.vectors;
  for (Index i = 0; i < outer.count; ++i) {
    for (Index j = 0; j < inner.count; ++j) {
      (plane.*Transform)(job.space.as<Real>() + i * outer.from + j * inner.from,
                         job.spectrum.as<Real>() + i * outer.to + j * inner.to);
    }
  }
}

template <class Real>
TransformKernels fft_kernels_of() {
  return {transform_tiles<Real, &Plane<Real>::template forward<false>>,
          transform_tiles<Real, &Plane<Real>::template forward<true>>,
          transform_tiles<Real, &Plane<Real>::inverse>};
}

}  // namespace

TransformKernels describe_fft(DType dtype) {
  return dtype == DType::f64 ? fft_kernels_of<double>() : fft_kernels_of<float>();
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_fft);

TransformKernels fft_kernels(DType dtype) { return HWY_DYNAMIC_DISPATCH(describe_fft)(dtype); }

}  // namespace faltung::cpu
#endif
