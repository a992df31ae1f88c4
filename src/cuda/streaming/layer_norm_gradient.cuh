// The gradients of a layer norm. A few lanes hold a pixel in registers, so that it is read once,
// and each keeps its channels' sums for the scale and the shift over many pixels.
#pragma once

#include "cuda/device/pixel_norm.cuh"
#include "cuda/device/run_sums.cuh"
#include "cuda/streaming/arguments.hpp"

namespace faltung::cuda {

template <class Element, LayerGradientShape Shape>
class LayerGradient {
  static constexpr int run = Shape.run;
  static constexpr int lanes = Shape.lanes;
  static constexpr int held = Shape.held;
  using Values = Vector<Element, run>;

 public:
  static constexpr int channels = lanes * held * run;

  struct Pixel {
    Bits<Values::bytes> x[held];
    Bits<Values::bytes> dy[held];
  };

  __forceinline__ explicit LayerGradient(const LayerGradientArguments& arguments)
      : arguments_(arguments) {}

  __forceinline__ Pixel load(Index number) const {
    Pixel pixel;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      const Index offset = number * arguments_.channels + channel_of(i);
      const bool present = number < arguments_.pixels && has_run(i);
      pixel.x[i] =
          load_global<Values::bytes>(static_cast<const Element*>(arguments_.x) + offset, present);
      pixel.dy[i] =
          load_global<Values::bytes>(static_cast<const Element*>(arguments_.dy) + offset, present);
    }
    return pixel;
  }

  /// All of a warp's lanes call it.
  __forceinline__ void finish(Index number, const Pixel& pixel, const Words<float, run>* scales) {
    Values normalized[held];
    Values scaled[held];
#pragma unroll
    for (int i = 0; i < held; ++i) normalized[i] = Values::of(pixel.x[i]);
    const PixelMap map = map_of_pixel<int(NormKind::layer), lanes>(
        arguments_.norm, arguments_.channels, [&](const auto& use) {
#pragma unroll
          for (int i = 0; i < held; ++i) {
            if (!has_run(i)) continue;
#pragma unroll
            for (const float value : normalized[i].at) use(value);
          }
        });
    const bool is_present = number < arguments_.pixels;
    float sum = 0;
    float products = 0;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      if (!has_run(i) || !is_present) continue;
      scaled[i] = Values::of(pixel.dy[i]);
#pragma unroll
      for (float& value : normalized[i].at) value = map(value);
      sums_[i].add(scaled[i], normalized[i]);
      const auto own = scales[i * lanes + lane_number() % lanes];
#pragma unroll
      for (int at = 0; at < run; ++at) {
        scaled[i].at[at] *= own.at[at];
        sum += scaled[i].at[at];
        products += scaled[i].at[at] * normalized[i].at[at];
      }
    }
    const float share = map.factor / static_cast<float>(arguments_.channels);
    sum = add_over_neighbours<lanes>(sum) * share;
    products = add_over_neighbours<lanes>(products) * share;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      if (!has_run(i) || !is_present) continue;
#pragma unroll
      for (int at = 0; at < run; ++at)
        scaled[i].at[at] = scaled[i].at[at] * map.factor - sum - normalized[i].at[at] * products;
      store_global<Values::bytes>(
          static_cast<Element*>(arguments_.dx) + number * arguments_.channels + channel_of(i),
          scaled[i].bits());
    }
  }

  /// Leaves the warp's totals by channel.
  __forceinline__ void leave(float (&totals)[2][channels]) {
    using Totals = LaneTotals<run, lanes>;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      Totals::gather(sums_[i].products);
      Totals::gather(sums_[i].sums);
      if (!Totals::is_owner()) continue;
#pragma unroll
      for (int at = 0; at < Totals::kept; ++at) {
        totals[0][channel_of(i) + Totals::first() + at] = sums_[i].products[at];
        totals[1][channel_of(i) + Totals::first() + at] = sums_[i].sums[at];
      }
    }
  }

 private:
  static __forceinline__ int channel_of(int number) {
    return (number * lanes + lane_number() % lanes) * run;
  }
  __forceinline__ bool has_run(int number) const {
    return channel_of(number) < arguments_.channels;
  }

  const LayerGradientArguments& arguments_;
  RunSums<run> sums_[held];
};

template <class Element, LayerGradientShape Shape>
void layer_norm_gradient(const LayerGradientArguments& arguments) {
  using Gradient = LayerGradient<Element, Shape>;
  constexpr int rows = layer_gradient_threads / Shape.lanes;
  __shared__ Words<float, Shape.run> scales[Shape.lanes * Shape.held];
  __shared__ float totals[layer_gradient_threads / warp_size][2][Gradient::channels];
  Gradient gradient(arguments);
  const Index row = threadIdx.x / (layer_gradient_threads / rows);
  const Index step = Index{gridDim.x} * rows;
  auto next = gradient.load(Index{blockIdx.x} * rows + row);
  for (int channel = int(threadIdx.x); channel < arguments.channels;
       channel += layer_gradient_threads)
    scales[channel / Shape.run].at[channel % Shape.run] =
        read_coefficient(arguments.norm.scale, 0, channel, 1);
  __syncthreads();
#pragma unroll 1
  for (Index first = Index{blockIdx.x} * rows; first < arguments.pixels; first += step) {
    const auto own = next;
    next = gradient.load(first + step + row);
    gradient.finish(first + row, own, scales);
  }
  admit_next_kernel();
  gradient.leave(totals[threadIdx.x / warp_size]);
  __syncthreads();
  for (int channel = int(threadIdx.x); channel < arguments.channels;
       channel += layer_gradient_threads) {
    Moments total{};
    for (const auto& of_warp : totals)
      total = {total.sum + of_warp[0][channel], total.squares + of_warp[1][channel]};
    arguments.moments.at(0, channel, blockIdx.x) = total;
  }
}

}  // namespace faltung::cuda
