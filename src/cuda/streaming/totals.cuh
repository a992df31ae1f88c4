// Adds up the moments that an earlier kernel has left.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/warp.cuh"
#include "cuda/streaming/arguments.hpp"

namespace faltung::cuda {

/// `Threads` share each result: a block, or a warp or fewer.
template <class Element, int Threads>
void total_moments(const TotalArguments& arguments) {
  constexpr int warps = streaming_threads / warp_size;
  constexpr int lanes = smaller(Threads, warp_size);
  __shared__ Moments of_warps[warps];
  const Index result = Index{blockIdx.x} * (streaming_threads / Threads) + threadIdx.x / Threads;
  const Moments* const moments = in_turn<Moments>(arguments.moments) + result * arguments.span;
  const Index span = result < arguments.results ? arguments.span : 0;
  Moments total{};
  const auto add = [&](const Moments& one) {
    total = {total.sum + one.sum, total.squares + one.squares};
  };
#pragma unroll 8
  for (Index at = threadIdx.x % Threads; at < span; at += Threads) add(moments[at]);
  total = {add_over_neighbours<lanes>(total.sum), add_over_neighbours<lanes>(total.squares)};
  if constexpr (Threads > warp_size) {
    if (lane_number() == 0) of_warps[threadIdx.x / warp_size] = total;
    __syncthreads();
    total = {};
    for (const Moments& one : of_warps) add(one);
  }
  if (threadIdx.x % Threads != 0 || span == 0) return;
  if (arguments.kind == TotalKind::statistics) {
    const double mean = total.sum / arguments.values;
    total = {mean, rectify(total.squares / arguments.values - mean * mean)};
  }
  if (arguments.first != nullptr)
    static_cast<Element*>(arguments.first)[result] = Element(static_cast<float>(total.sum));
  if (arguments.second != nullptr) arguments.second[result] = static_cast<float>(total.squares);
  if (arguments.statistics != nullptr) {
    arguments.statistics[result] = {
        static_cast<float>(total.sum),
        static_cast<float>(1 / sqrt(total.squares + arguments.epsilon))};
  }
}

}  // namespace faltung::cuda
