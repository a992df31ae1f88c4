// The bias gradient on its own: the sum of dy over all but its channels.
#pragma once

#include "cuda/algorithms/channel_sums/shape.hpp"
#include "cuda/device/partials.cuh"

namespace faltung::cuda {

template <class Element, SumsShape Shape>
void channel_sums(const GradientArguments& arguments) {
  constexpr SumsShape shape = Shape;
  constexpr int channels = shape.channels;
  using Run = Vector<Element, channels * shape.columns>;
  const Tiling& tiling = arguments.tiling;
  const Partials& partials = arguments.partials;
  const int lanes = shape.is_planar != 0 ? 1 : static_cast<int>(arguments.lanes.value);
  unsigned partial = blockIdx.x;
  const int first_vector = take(partial, tiling.channels) * lanes;
  unsigned worker = threadIdx.x;
  const int channel = (first_vector + take(worker, arguments.lanes)) * channels;
  const unsigned workers = sums_threads / lanes;
  const unsigned step = partials.count * workers;
  const bool has_work = worker < workers && channel < arguments.dy.channels;

  ComputeType<Element> sums[channels] = {};
  for (unsigned first = has_work ? partial * workers + worker : tiling.count; first < tiling.count;
       first += shape.loads * step) {
    Run runs[shape.loads];
#pragma unroll
    for (int i = 0; i < shape.loads; ++i) {
      unsigned rest = first + i * step;
      const bool present = rest < tiling.count;
      Place at{0, channel};
      at.space[2] = take(rest, tiling.space[2]) * shape.columns;
      at.space[1] = take(rest, tiling.space[1]);
      at.space[0] = take(rest, tiling.space[0]);
      at.image = static_cast<int>(rest);
      runs[i] = Run::load(address_of<Element>(arguments.dy, at), present);
    }
#pragma unroll
    for (int c = 0; c < channels; ++c) {
      // A sum of its own keeps the long chain of additions, and so its rounding, short.
      ComputeType<Element> sum = 0;
#pragma unroll
      for (int i = 0; i < shape.loads * shape.columns; ++i)
        sum += runs[i / shape.columns].at[c + i % shape.columns];
      sums[c] += sum;
    }
  }
  add_over_workers<sums_threads, Shape.is_planar != 0>(sums, lanes, [&](int lane, int c, auto sum) {
    const int k = (first_vector + lane) * channels + c;
    if (k >= arguments.dy.channels) return;
    const Index offset = k * partials.bias_stride;
    if constexpr (Shape.is_widened != 0) {
      write_partial<ComputeType<Element>>(partials, int(partial), partials.biases, offset, sum);
    } else {
      write_partial<Element>(partials, int(partial), partials.biases, offset, sum);
    }
  });
}

}  // namespace faltung::cuda
