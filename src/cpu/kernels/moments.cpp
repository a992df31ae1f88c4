#include "cpu/kernels/moments.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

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

// Of the distances of a pixel's channels from `center`, and of their squares.
HWY_INLINE std::pair<float, float> sum_channels(const float* pixel, Index channels, float center) {
  const hn::ScalableTag<float> tag;
  const auto lanes = static_cast<Index>(hn::Lanes(tag));
  auto sums = hn::Zero(tag);
  auto squares = hn::Zero(tag);
  const auto add = [&](auto distances) HWY_ATTR {
    sums = hn::Add(sums, distances);
    squares = hn::MulAdd(distances, distances, squares);
  };
  const auto distances_at = [&](Index at) HWY_ATTR {
    return hn::Sub(hn::LoadU(tag, pixel + at), hn::Set(tag, center));
  };
  Index at = 0;
  for (; at + lanes <= channels; at += lanes) add(distances_at(at));
  if (at < channels) add(hn::IfThenElseZero(hn::FirstN(tag, channels - at), distances_at(at)));
  return {hn::GetLane(hn::SumOfLanes(tag, sums)), hn::GetLane(hn::SumOfLanes(tag, squares))};
}

void normalize_pixels(const PixelNorm& norm, float* values, Index count, Index pitch,
                      Index channels, const float* scales, const float* shifts) {
  const hn::ScalableTag<float> tag;
  const bool is_centered = norm.kind == NormKind::layer;
  const float share = 1 / float(channels);
  const auto epsilon = float(norm.epsilon);
  for (float* pixel = values; pixel < values + count * pitch; pixel += pitch) {
    const float mean = is_centered ? sum_channels(pixel, channels, 0).first * share : 0;
    const auto [sum, squares] = sum_channels(pixel, channels, mean);
    // What the rounding of the mean has left.
    const float rest = is_centered ? sum * share : 0;
    const float divisor = norm.kind == NormKind::l2
                              ? std::max(std::sqrt(squares), epsilon)
                              : std::sqrt(std::max(squares * share - rest * rest, 0.0F) + epsilon);
    const auto factor = hn::Set(tag, float(norm.factor) / divisor);
    for (Index at = 0; at < channels; at += static_cast<Index>(hn::Lanes(tag))) {
      const auto distances =
          hn::Sub(hn::Sub(hn::LoadU(tag, pixel + at), hn::Set(tag, mean)), hn::Set(tag, rest));
      hn::StoreU(hn::MulAdd(hn::Mul(distances, factor), hn::LoadU(tag, scales + at),
                            hn::LoadU(tag, shifts + at)),
                 tag, pixel + at);
    }
  }
}

}  // namespace

MomentKernels describe_moments() { return {add_moments, normalize_values, normalize_pixels}; }

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_moments);

MomentKernels moment_kernels() { return HWY_DYNAMIC_DISPATCH(describe_moments)(); }

}  // namespace faltung::cpu
#endif
