#include "cpu/kernels/moments.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/moments.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

void add_moments(const float* values, const float* pivots, float* sums, float* squares,
                 Index count) {
  const hn::ScalableTag<float> tag;
  for (Index at = 0; at < count; at += static_cast<Index>(hn::Lanes(tag))) {
    const auto distances = hn::Sub(hn::LoadU(tag, values + at), hn::LoadU(tag, pivots + at));
    hn::StoreU(hn::Add(distances, hn::LoadU(tag, sums + at)), tag, sums + at);
    hn::StoreU(hn::MulAdd(distances, distances, hn::LoadU(tag, squares + at)), tag, squares + at);
  }
}

void normalize_values(float* values, const float* means, const float* scales, const float* shifts,
                      Index count) {
  const hn::ScalableTag<float> tag;
  for (Index at = 0; at < count; at += static_cast<Index>(hn::Lanes(tag))) {
    const auto distances = hn::Sub(hn::LoadU(tag, values + at), hn::LoadU(tag, means + at));
    hn::StoreU(hn::MulAdd(distances, hn::LoadU(tag, scales + at), hn::LoadU(tag, shifts + at)), tag,
               values + at);
  }
}

}  // namespace

MomentKernels describe_moments() { return {add_moments, normalize_values}; }

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_moments);

MomentKernels moment_kernels() { return HWY_DYNAMIC_DISPATCH(describe_moments)(); }

}  // namespace faltung::cpu
#endif
