// The norm over a pixel's channels, which some neighbouring lanes hold.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/warp.cuh"

namespace faltung::cuda {

/// It maps a value to ((value - mean) - rest) * factor.
struct PixelMap {
  __forceinline__ float operator()(float value) const { return (value - mean - rest) * factor; }

  float mean = 0;
  /// What the rounding of the mean has left.
  float rest = 0;
  float factor = 1;
};

/// All of a warp's lanes call it. `for_each_value(use)` calls `use` with this lane's channels.
template <int Kind, int Lanes, class ForEach>
__forceinline__ PixelMap map_of_pixel(const NormArguments& norm, int channels,
                                      const ForEach& for_each_value) {
  constexpr auto kind = static_cast<NormKind>(Kind);
  const float share = 1 / static_cast<float>(channels);
  PixelMap map;
  if constexpr (kind == NormKind::layer) {
    for_each_value([&](float value) { map.mean += value; });
    map.mean = add_over_neighbours<Lanes>(map.mean) * share;
  }
  float squares = 0;
  for_each_value([&](float value) {
    const float distance = value - map.mean;
    if (kind == NormKind::layer) map.rest += distance;
    squares += distance * distance;
  });
  squares = add_over_neighbours<Lanes>(squares);
  if constexpr (kind == NormKind::layer) map.rest = add_over_neighbours<Lanes>(map.rest) * share;
  if constexpr (kind == NormKind::l2) {
    const float length = sqrtf(squares);
    map.factor = norm.factor / (length < norm.epsilon ? norm.epsilon : length);
  } else {
    map.factor =
        norm.factor * rsqrtf(rectify(squares * share - map.rest * map.rest) + norm.epsilon);
  }
  return map;
}

}  // namespace faltung::cuda
