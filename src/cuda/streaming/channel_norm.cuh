// Norms over a pixel's channels. A few lanes hold a pixel in registers, so that it is read once.
#pragma once

#include "cuda/device/pixel_norm.cuh"
#include "cuda/streaming/arguments.hpp"

namespace faltung::cuda {

/// This thread's first.
template <ChannelNormShape Shape>
__forceinline__ Index first_pixel(const ChannelNormArguments& arguments) {
  constexpr int lanes = Shape.lanes;
  return Index{blockIdx.x} * arguments.rounds * (streaming_threads / lanes) + threadIdx.x / lanes;
}

template <class Element, ChannelNormShape Shape>
__forceinline__ void normalize_held_pixels(const ChannelNormArguments& arguments) {
  constexpr ChannelNormShape shape = Shape;
  constexpr int step = shape.lanes * shape.run;
  using Values = Vector<Element, shape.run>;
  __shared__ Words<float, shape.run> coefficients[2][shape.lanes * shape.held];
  const auto lane = static_cast<int>(threadIdx.x % shape.lanes);
  const auto has_run = [&](int number) {
    return lane * shape.run + number * step < arguments.channels;
  };
  Index pixel = first_pixel<Shape>(arguments);
  Bits<Values::bytes> runs[shape.held];
  const auto load = [&](bool is_wanted) {
    const auto* from =
        static_cast<const Element*>(arguments.x) + pixel * arguments.channels + lane * shape.run;
#pragma unroll
    for (int i = 0; i < shape.held; ++i)
      runs[i] = load_global<Values::bytes>(from + i * step,
                                           is_wanted && pixel < arguments.pixels && has_run(i));
  };
  load(true);
  for (int channel = int(threadIdx.x); channel < arguments.channels; channel += streaming_threads) {
    const auto own = [&](int which) -> float& {
      return coefficients[which][channel / shape.run].at[channel % shape.run];
    };
    own(0) = read_coefficient(arguments.norm.scale, 0, channel, 1);
    own(1) = read_coefficient(arguments.norm.shift, 0, channel, 0);
  }
  __syncthreads();
#pragma unroll 1
  for (int left = arguments.rounds; left > 0; --left) {
    Values values[shape.held];
#pragma unroll
    for (int i = 0; i < shape.held; ++i) values[i] = Values::of(runs[i]);
    Element* const to =
        static_cast<Element*>(arguments.y) + pixel * arguments.channels + lane * shape.run;
    const bool is_present = pixel < arguments.pixels;
    pixel += streaming_threads / shape.lanes;
    load(left > 1);
    const PixelMap map = map_of_pixel<shape.kind, shape.lanes>(
        arguments.norm, arguments.channels, [&](const auto& use) {
#pragma unroll
          for (int i = 0; i < Shape.held; ++i) {
            if (!has_run(i)) continue;
#pragma unroll
            for (const float value : values[i].at) use(value);
          }
        });
#pragma unroll
    for (int i = 0; i < shape.held; ++i) {
      if (!has_run(i)) continue;
      const auto scales = coefficients[0][lane + i * shape.lanes];
      const auto shifts = coefficients[1][lane + i * shape.lanes];
#pragma unroll
      for (int at = 0; at < shape.run; ++at)
        values[i].at[at] = map(values[i].at[at]) * scales.at[at] + shifts.at[at];
      store_global<Values::bytes>(
          to + i * step, activated_bits<shape.activation>(values[i], arguments.slope), is_present);
    }
  }
}

/// A warp reads its pixel again for each step, from the caches.
template <class Element, ChannelNormShape Shape>
__forceinline__ void normalize_wide_pixel(const ChannelNormArguments& arguments) {
  constexpr int run = Shape.run;
  using Values = Vector<Element, run>;
  const Index pixel = first_pixel<Shape>(arguments);
  if (pixel >= arguments.pixels) return;
  const auto for_each_run = [&](const auto& use) {
    const auto* from = static_cast<const Element*>(arguments.x) + pixel * arguments.channels;
    for (int channel = lane_number() * run; channel < arguments.channels;
         channel += warp_size * run)
      use(channel, Values::load(from + channel));
  };
  const PixelMap map =
      map_of_pixel<Shape.kind, warp_size>(arguments.norm, arguments.channels, [&](const auto& use) {
        for_each_run([&](int, const Values& values) {
#pragma unroll
          for (const float value : values.at) use(value);
        });
      });
  for_each_run([&](int channel, Values values) {
#pragma unroll
    for (int i = 0; i < run; ++i) {
      values.at[i] = map(values.at[i]) * read_coefficient(arguments.norm.scale, 0, channel + i, 1) +
                     read_coefficient(arguments.norm.shift, 0, channel + i, 0);
    }
    store_global<Values::bytes>(
        static_cast<Element*>(arguments.y) + pixel * arguments.channels + channel,
        activated_bits<Shape.activation>(values, arguments.slope));
  });
}

template <class Element, ChannelNormShape Shape>
void channel_norm(const ChannelNormArguments& arguments) {
  if constexpr (Shape.held > 0) {
    normalize_held_pixels<Element, Shape>(arguments);
  } else {
    normalize_wide_pixel<Element, Shape>(arguments);
  }
}

}  // namespace faltung::cuda
