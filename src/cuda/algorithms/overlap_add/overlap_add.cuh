// Adds up the patches that overlap each output, in a fixed order.
#pragma once

#include "cuda/algorithms/overlap_add/arguments.hpp"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/place.cuh"

namespace faltung::cuda {

/// The sums that reach an output along one axis.
struct Overlaps {
  int count;
  unsigned first;
  unsigned step;
};

constexpr int common_divisor(int a, int b) { return b == 0 ? a : common_divisor(b, a % b); }

/// Of a number that has no divisor in common with the modulus.
constexpr int modular_inverse(int number, int modulus) {
  number %= modulus;
  return number <= 1 ? number
                     : (1 + modulus * (number - modular_inverse(modulus, number))) / number;
}

template <Window Along>
__forceinline__ Overlaps overlaps_of(const OverlapAxis& axis, int output) {
  constexpr unsigned upsample = Along.upsample;
  constexpr unsigned dilation = Along.dilation;
  constexpr unsigned common = common_divisor(upsample, dilation);
  // Every that many taps, one meets an input.
  constexpr unsigned period = upsample / common;
  constexpr unsigned inverse = modular_inverse(dilation / common, period);
  // The position of the first tap, among the inputs with their zeros between them.
  const int start = output * Along.stride - axis.pad;
  const int room = (axis.inputs - 1) * Along.upsample - start;
  const int last = smaller(Along.taps - 1, int(unsigned(room) / dilation));
  unsigned tap = start < 0 ? (unsigned(-start) + dilation - 1) / dilation : 0;
  const unsigned missing = (upsample - (start + tap * dilation) % upsample) % upsample;
  tap += missing / common * inverse % period;
  const bool has_any = room >= 0 && missing % common == 0 && int(tap) <= last;
  return {has_any ? int((last - tap) / period) + 1 : 0,
          tap * axis.tap_step + (start + tap * dilation) / upsample * axis.input_step,
          period * axis.tap_step + dilation / common * axis.input_step};
}

template <class Element, OverlapShape Shape>
void overlap_add(const OverlapArguments& arguments) {
  using Real = ComputeType<Element>;
  unsigned rest = blockIdx.x * overlap_threads + threadIdx.x;
  if (rest >= arguments.count) return;
  Place at;
  unsigned first = arguments.origin;
  const auto take_channel = [&] {
    const int channel = take(rest, arguments.channels);
    const int group = take(rest, arguments.groups);
    at.channel = group * static_cast<int>(arguments.channels.value) + channel;
    first += channel * arguments.channel_step + group * arguments.group_step;
  };
  if constexpr (Shape.is_along_channels != 0) take_channel();
  Overlaps overlaps[3];
  unroll<3>([&]<int Step> {
    constexpr int axis = 2 - Step;
    at.space[axis] = take(rest, arguments.axes[axis].outputs);
    overlaps[axis] = overlaps_of<Shape.axes[axis]>(arguments.axes[axis], at.space[axis]);
    first += overlaps[axis].first;
  });
  if constexpr (Shape.is_along_channels == 0) take_channel();
  at.image = static_cast<int>(rest);
  first += rest * arguments.image_step;

  const auto* const sums = once_written<Real>(arguments.sums);
  // Equal terms all round one way, and a long chain of them in f32 would leave the bound.
  constexpr int taps = Shape.axes[0].taps * Shape.axes[1].taps * Shape.axes[2].taps;
  typename Choice<sizeof(Element) == 2 && taps <= 1024, float, double>::Type total = 0;
  const auto along = [&]<int Axis>(unsigned offset, const auto& next) {
    constexpr Window window = Shape.axes[Axis];
    constexpr int period = window.upsample / common_divisor(window.upsample, window.dilation);
    if constexpr (window.taps <= period) {
      if (overlaps[Axis].count > 0) next(offset);
    } else {
      constexpr int unrolled = Axis == 2 || Shape.axes[2].taps == 1 ? 4 : 1;
#pragma unroll unrolled
      for (int i = 0; i < overlaps[Axis].count; ++i) next(offset + i * overlaps[Axis].step);
    }
  };
#pragma unroll 1
  for (int split = 0; split < arguments.splits; ++split, first += arguments.split_step) {
    along.template operator()<0>(first, [&](unsigned plane) {
      along.template operator()<1>(plane, [&](unsigned row) {
        along.template operator()<2>(row, [&](unsigned offset) { total += sums[offset]; });
      });
    });
  }
  const auto* bias = static_cast<const Element*>(arguments.bias);
  if (bias != nullptr) bias += at.channel * arguments.bias_stride;
  finish(arguments.epilogue, total, bias, *address_of<Element>(arguments.out, at));
}

}  // namespace faltung::cuda
