#include "cpu/kernels/streams.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/streams.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "cpu/kernels/activation-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

// The hardware's own prefetcher stops at the end of each page.
constexpr std::uintptr_t prefetched_bytes = 1024;

template <class Real>
HWY_INLINE Lookahead ahead_of(const Real* first) {
  return {reinterpret_cast<std::uintptr_t>(first) + prefetched_bytes,
          hn::Lanes(hn::ScalableTag<Real>()) * sizeof(Real)};
}

void add_moments(const float* values, const float* pivots, float* sums, float* squares,
                 Index count) {
  const hn::ScalableTag<float> tag;
  Lookahead later = ahead_of(values);
  for (Index at = 0; at < count; at += static_cast<Index>(hn::Lanes(tag))) {
    later.advance();
    const auto distances = hn::Sub(hn::LoadU(tag, values + at), hn::LoadU(tag, pivots + at));
    hn::StoreU(hn::Add(distances, hn::LoadU(tag, sums + at)), tag, sums + at);
    hn::StoreU(hn::MulAdd(distances, distances, hn::LoadU(tag, squares + at)), tag, squares + at);
  }
}

void add_values(const float* values, float* sums, Index count) {
  const hn::ScalableTag<float> tag;
  Lookahead later = ahead_of(values);
#pragma GCC unroll 2
  for (Index at = 0; at < count; at += static_cast<Index>(hn::Lanes(tag))) {
    later.advance();
    hn::StoreU(hn::Add(hn::LoadU(tag, values + at), hn::LoadU(tag, sums + at)), tag, sums + at);
  }
}

void multiply_values(const float* values, const float* scales, float* results, Index count) {
  const hn::ScalableTag<float> tag;
  Lookahead later = ahead_of(values);
#pragma GCC unroll 2
  for (Index at = 0; at < count; at += static_cast<Index>(hn::Lanes(tag))) {
    later.advance();
    hn::StoreU(hn::Mul(hn::LoadU(tag, values + at), hn::LoadU(tag, scales + at)), tag,
               results + at);
  }
}

template <class Real, class Function>
HWY_INLINE void map_reals(const ValueMap map, Index count, const Function& function) {
  const hn::ScalableTag<Real> tag;
  Lookahead later_x = ahead_of(map.x.as<Real>());
  Lookahead later_y = ahead_of(map.y.as<Real>());
  const auto first_factor = hn::Set(tag, Real(map.factors[0]));
  const auto second_factor = hn::Set(tag, Real(map.factors[1]));
  for (Index at = 0; at < count; at += static_cast<Index>(hn::Lanes(tag))) {
    later_x.advance();
    later_y.advance();
    const auto load = [&](Pointer array) HWY_ATTR { return hn::LoadU(tag, array.as<Real>() + at); };
    auto values = load(map.x);
    if (map.means.address != nullptr) values = hn::Sub(values, load(map.means));
    const auto shifts = map.shifts.address == nullptr ? hn::Zero(tag) : load(map.shifts);
    values = map.scales.address == nullptr ? hn::Add(values, shifts)
                                           : hn::MulAdd(values, load(map.scales), shifts);
    if (map.addends[0].address != nullptr)
      values = hn::MulAdd(first_factor, load(map.addends[0]), values);
    if (map.addends[1].address != nullptr)
      values = hn::MulAdd(second_factor, load(map.addends[1]), values);
    hn::StoreU(function(values), tag, map.y.as<Real>() + at);
  }
}

template <class Real>
void map_values_of(const ValueMap& map, Index count) {
  visit_activation(hn::ScalableTag<Real>(), map.function,
                   [&](const auto& function) HWY_ATTR { map_reals<Real>(map, count, function); });
}

void map_values(const ValueMap& map, Index count) {
  (map.y.element_bytes == sizeof(double) ? map_values_of<double> : map_values_of<float>)(map,
                                                                                         count);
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

struct PixelStatistics {
  float mean;
  /// What the rounding of the mean has left.
  float rest;
  float factor;
};

PixelStatistics statistics_of(const PixelNorm& norm, const float* pixel, Index channels) {
  const bool is_centered = norm.kind == NormKind::layer;
  const float share = 1 / float(channels);
  const auto epsilon = float(norm.epsilon);
  const float mean = is_centered ? sum_channels(pixel, channels, 0).first * share : 0;
  const auto [sum, squares] = sum_channels(pixel, channels, mean);
  const float rest = is_centered ? sum * share : 0;
  const float divisor = norm.kind == NormKind::l2
                            ? std::max(std::sqrt(squares), epsilon)
                            : std::sqrt(std::max(squares * share - rest * rest, 0.0F) + epsilon);
  return {mean, rest, float(norm.factor) / divisor};
}

void normalize_pixels(const PixelNorm& norm, const ValueMap& map, Index count, Index pitch,
                      Index channels) {
  const hn::ScalableTag<float> tag;
  const float* const x = map.x.as<float>();
  auto* const y = map.y.as<float>();
  const float* const scales = map.scales.as<float>();
  const float* const shifts = map.shifts.as<float>();
  visit_activation(tag, map.function, [&](const auto& function) HWY_ATTR {
    Lookahead later_x = ahead_of(x);
    Lookahead later_y = ahead_of(y);
    // A pixel ahead, so that the root and the division hold nothing up.
    PixelStatistics next = statistics_of(norm, x, channels);
    for (Index first = 0; first < count * pitch; first += pitch) {
      const PixelStatistics own = next;
      if (first + pitch < count * pitch) next = statistics_of(norm, x + first + pitch, channels);
      for (Index at = 0; at < channels; at += static_cast<Index>(hn::Lanes(tag))) {
        later_x.advance();
        later_y.advance();
        const auto distances =
            hn::Sub(hn::Sub(hn::LoadU(tag, x + first + at), hn::Set(tag, own.mean)),
                    hn::Set(tag, own.rest));
        const auto values = hn::MulAdd(hn::Mul(distances, hn::Set(tag, own.factor)),
                                       hn::LoadU(tag, scales + at), hn::LoadU(tag, shifts + at));
        hn::StoreU(function(values), tag, y + first + at);
      }
    }
  });
}

void write_lines(const std::byte* from, std::byte* to, Index bytes) {
  const hn::CappedTag<std::uint32_t, line_bytes / sizeof(std::uint32_t)> tag;
  for (Index at = 0; at < bytes; at += Index(hn::Lanes(tag) * sizeof(std::uint32_t))) {
    hn::Stream(hn::LoadU(tag, reinterpret_cast<const std::uint32_t*>(from + at)), tag,
               reinterpret_cast<std::uint32_t*>(to + at));
  }
}

void end_writes() { hwy::FlushStream(); }

}  // namespace

StreamKernels describe_streams() {
  return {add_moments,      add_values,  multiply_values, map_values,
          normalize_pixels, write_lines, end_writes};
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_streams);

StreamKernels stream_kernels() { return HWY_DYNAMIC_DISPATCH(describe_streams)(); }

}  // namespace faltung::cpu
#endif
