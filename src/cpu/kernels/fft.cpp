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

#include "cpu/kernels/fft-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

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
