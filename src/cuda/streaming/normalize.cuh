// Group norms and means: sums over slices of an image, and the pass that applies their totals.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/run_sums.cuh"
#include "cuda/streaming/strip.cuh"

namespace faltung::cuda {

/// Calls `use(number, values)` for each of a strip's pixels, with `Batch` loads in flight.
template <int Batch, class Element, int Run, class Use>
__forceinline__ void for_each_pixel(const Element* first, const Strip<Run>& strip, const Use& use) {
  using Values = Vector<Element, Run>;
#pragma unroll 1
  for (int done = 0; done < strip.count; done += Batch) {
    Bits<Values::bytes> runs[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i)
      runs[i] = load_global<Values::bytes>(first + (done + i) * strip.step, done + i < strip.count);
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (done + i < strip.count) use(done + i, Values::of(runs[i]));
    }
  }
}

/// With `HasSquares`, a thread sums the distances from its first value, so that a mean far from
/// zero costs no accuracy.
template <class Element, int Run, bool HasSquares>
void sum_slices(const MomentArguments& arguments) {
  __shared__ Moments rows[Run][streaming_threads];
  const PixelWalk& walk = arguments.walk;
  const Strip<Run> strip(walk);
  const Element* const first = once_written<Element>(arguments.x) + strip.offset;
  if constexpr (!HasSquares) admit_next_kernel();
  const auto pivots = Vector<Element, Run>::load(first, HasSquares && strip.count > 0);
  float sums[Run] = {};
  float squares[Run] = {};
  for_each_pixel<8>(first, strip, [&](int, const Vector<Element, Run>& values) {
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      const float distance = HasSquares ? values.at[i] - pivots.at[i] : values.at[i];
      sums[i] += distance;
      if constexpr (HasSquares) squares[i] += distance * distance;
    }
  });
  if constexpr (HasSquares) admit_next_kernel();
#pragma unroll
  for (int i = 0; i < Run; ++i)
    rows[i][threadIdx.x] = moments_around(pivots.at[i], strip.count, sums[i], squares[i]);
  add_over_strips(rows, walk, strip, [&](int channel, const Moments& total) {
    if (arguments.moments.data != nullptr) {
      arguments.moments.at(strip.image, channel, strip.slice) = total;
    } else {
      static_cast<Element*>(arguments.means)[Index{strip.image} * walk.channels + channel] =
          Element(static_cast<float>(total.sum / static_cast<double>(walk.pixels)));
    }
  });
}

template <class Element, int Run, int Function>
void normalize(const NormalizeArguments& arguments) {
  const Strip<Run> strip(arguments.walk);
  const Element* const x = in_turn<Element>(arguments.x) + strip.offset;
  if (strip.count == 0) return;
  Coefficients scale = arguments.scale;
  Coefficients shift = arguments.shift;
  scale.data = once_written<void>(scale.data);
  shift.data = once_written<void>(shift.data);
  float means[Run] = {};
  float scales[Run];
  float shifts[Run];
#pragma unroll
  for (int i = 0; i < Run; ++i) {
    scales[i] = read_coefficient(scale, int(strip.image), strip.channel + i, 1);
    shifts[i] = read_coefficient(shift, int(strip.image), strip.channel + i, 0);
  }
  if (arguments.statistics != nullptr) {
    const auto* const statistics =
        once_written<GroupStatistics>(arguments.statistics) + Index{strip.image} * arguments.groups;
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      unsigned group = strip.channel + i;
      take(group, arguments.group_channels);
      const GroupStatistics own = statistics[group];
      means[i] = own.mean;
      scales[i] *= own.inverse_deviation;
    }
  }
  Element* const out = static_cast<Element*>(arguments.y) + strip.offset;
  for_each_pixel<4>(x, strip, [&](int number, Vector<Element, Run> values) {
#pragma unroll
    for (int i = 0; i < Run; ++i) values.at[i] = (values.at[i] - means[i]) * scales[i] + shifts[i];
    store_global<values.bytes>(out + number * strip.step,
                               activated_bits<Function>(values, arguments.slope));
  });
}

}  // namespace faltung::cuda
