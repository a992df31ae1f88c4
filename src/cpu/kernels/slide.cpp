#include "cpu/kernels/slide.hpp"

#include <algorithm>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/slide.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <int Taps, int Step, class Real, class Vector>
HWY_INLINE void add_taps(const Real* row, const Real* filter, Vector* sums) {
  const hn::ScalableTag<Real> tag;
  constexpr auto lanes = static_cast<Index>(hn::MaxLanes(hn::ScalableTag<Real>()));
  Vector weights[Taps];
#pragma GCC unroll 8
  for (int tap = 0; tap < Taps; ++tap) weights[tap] = hn::Load(tag, filter + tap * lanes);
#pragma GCC unroll 32
  for (int at = 0; at < (slide_strip - 1) * Step + Taps; ++at) {
    const Vector pixel = hn::Load(tag, row + at * lanes);
#pragma GCC unroll 8
    for (int tap = 0; tap < Taps; ++tap) {
      const int result = (at - tap) / Step;
      if (at < tap || (at - tap) % Step != 0 || result >= slide_strip) continue;
      sums[result] = hn::MulAdd(pixel, weights[tap], sums[result]);
    }
  }
}

template <int Taps, int Step, class Real, class Vector>
HWY_INLINE void add_chains(const Real* image, const Real* filter, std::span<const Offsets> runs,
                           Vector* totals) {
  constexpr std::size_t chain = most_chain / Taps;
  while (!runs.empty()) {
    const std::span own = runs.first(std::min(chain, runs.size()));
    runs = runs.subspan(own.size());
    Vector sums[slide_strip];
    for (auto& sum : sums) sum = hn::Zero(hn::ScalableTag<Real>());
    for (const Offsets run : own) add_taps<Taps, Step>(image + run.from, filter + run.to, sums);
    for (int result = 0; result < slide_strip; ++result)
      totals[result] = hn::Add(totals[result], sums[result]);
  }
}

template <class Real, int Taps, int Step, bool IsLong>
void slide_by(const Slide& job) {
  const hn::ScalableTag<Real> tag;
  const std::span runs = job.runs;
  const std::span single_taps = job.single_taps;
  const Real* const filter = job.filter.as<Real>();
  for (const Offsets strip : job.strips) {
    const Real* const image = job.image.as<Real>() + strip.from;
    hn::Vec<decltype(tag)> sums[slide_strip];
#pragma GCC unroll 8
    for (auto& sum : sums) sum = hn::Zero(tag);
    if constexpr (IsLong) {
      add_chains<Taps, Step>(image, filter, runs, sums);
      add_chains<1, Step>(image, filter, single_taps, sums);
    } else {
      for (const Offsets run : runs) add_taps<Taps, Step>(image + run.from, filter + run.to, sums);
      for (const Offsets tap : single_taps)
        add_taps<1, Step>(image + tap.from, filter + tap.to, sums);
    }
    Real* const to = job.sums.as<Real>() + strip.to;
    const Index stride = job.sum_stride;
#pragma GCC unroll 8
    for (int result = 0; result < slide_strip; ++result)
      hn::StoreU(sums[result], tag, to + result * stride);
  }
}

template <class Real, bool IsLong>
void slide_in(const Slide& job) {
  using Kernels = std::array<SlideKernel, 2>;
  static constexpr std::array by_taps{
      Kernels{slide_by<Real, 3, 1, IsLong>, slide_by<Real, 3, 2, IsLong>},
      Kernels{slide_by<Real, 5, 1, IsLong>, slide_by<Real, 5, 2, IsLong>},
      Kernels{slide_by<Real, 7, 1, IsLong>, slide_by<Real, 7, 2, IsLong>}};
  by_taps[job.run_taps / 2 - 1][job.result_step - 1](job);
}

template <class Real>
void slide(const Slide& job) {
  if constexpr (std::is_same_v<Real, float>) {
    if (std::ssize(job.runs) * job.run_taps + std::ssize(job.single_taps) > most_chain)
      return slide_in<Real, true>(job);
  }
  slide_in<Real, false>(job);
}

}  // namespace

SlideKernel describe_slide(DType dtype) {
  return dtype == DType::f64 ? slide<double> : slide<float>;
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_slide);

SlideKernel slide_kernel(DType dtype) { return HWY_DYNAMIC_DISPATCH(describe_slide)(dtype); }

}  // namespace faltung::cpu
#endif
