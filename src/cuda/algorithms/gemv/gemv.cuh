// The forward pass on images of one pixel. A few lanes take each output.
#pragma once

#include "cuda/algorithms/gemv/arguments.hpp"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/place.cuh"

namespace faltung::cuda {

template <class Element, int Run>
void gemv(const GemvArguments& arguments) {
  using Values = Vector<Element, Run>;
  const unsigned thread = blockIdx.x * gemv_threads + threadIdx.x;
  const int lanes = 1 << arguments.lane_bits;
  const int lane = static_cast<int>(thread) & (lanes - 1);
  unsigned sample = thread >> arguments.lane_bits;
  const bool has_output = sample < arguments.count;
  const int output = take(sample, arguments.outputs);
  const auto element_of = [](const GemvMatrix& matrix, Index row, Index channel) {
    return static_cast<const Element*>(matrix.data) + row * matrix.row_stride +
           channel * matrix.channel_stride;
  };
  const int inputs = has_output ? arguments.inputs : 0;
  GemvMatrix samples = arguments.x;
  GemvMatrix weights = arguments.w;
  // The weights arrive while the kernel before this one runs.
#pragma unroll
  for (int i = 0; i < gemv_loads; ++i) {
    const int input = (lane + i * lanes) * Run;
    if (input < inputs && sample == 0)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(element_of(weights, output, input)));
  }
  samples.data = in_turn<void>(samples.data);
  weights.data = once_written<void>(weights.data);
  ComputeType<Element> sum = 0;
#pragma unroll 1
  for (int first = lane * Run; first < inputs; first += gemv_loads * lanes * Run) {
    Bits<Values::bytes> x[gemv_loads];
    Bits<Values::bytes> w[gemv_loads];
#pragma unroll
    for (int i = 0; i < gemv_loads; ++i) {
      const int input = first + i * lanes * Run;
      x[i] = load_global<Values::bytes>(element_of(samples, sample, input), input < inputs);
      w[i] = load_global<Values::bytes>(element_of(weights, output, input), input < inputs);
    }
#pragma unroll
    for (int i = 0; i < gemv_loads; ++i) {
      const Values factors[2] = {Values::of(x[i]), Values::of(w[i])};
#pragma unroll
      for (int at = 0; at < Run; ++at) sum += factors[0].at[at] * factors[1].at[at];
    }
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(0xffffffffU, sum, distance);
  if (!has_output || lane != 0) return;
  const Element* const bias =
      arguments.bias.data == nullptr ? nullptr : element_of(arguments.bias, 0, output);
  finish(arguments.epilogue, sum, bias,
         *const_cast<Element*>(element_of(arguments.y, sample, output)));
}

}  // namespace faltung::cuda
