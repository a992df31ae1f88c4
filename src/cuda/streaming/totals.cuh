// Adds up the moments that an earlier kernel has left.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/warp.cuh"
#include "cuda/streaming/arguments.hpp"

namespace faltung::cuda {

/// A block, or without `TakesBlocks` a warp, for each result.
template <class Element, bool TakesBlocks>
void total_moments(const TotalArguments& arguments) {
  constexpr int warps = streaming_threads / warp_size;
  constexpr int threads = TakesBlocks ? streaming_threads : warp_size;
  __shared__ Moments of_warps[warps];
  const Index result = Index{blockIdx.x} * (streaming_threads / threads) + threadIdx.x / threads;
  const Moments* const moments = in_turn<Moments>(arguments.moments) + result * arguments.span;
  if (result >= arguments.results) return;
  Moments total{};
  const auto add = [&](const Moments& one) {
    total = {total.sum + one.sum, total.squares + one.squares};
  };
#pragma unroll 8
  for (Index at = threadIdx.x % threads; at < arguments.span; at += threads) add(moments[at]);
  total = {add_over_lanes(total.sum), add_over_lanes(total.squares)};
  if constexpr (TakesBlocks) {
    if (lane_number() == 0) of_warps[threadIdx.x / warp_size] = total;
    __syncthreads();
    total = {};
    for (const Moments& one : of_warps) add(one);
  }
  if (threadIdx.x % threads != 0) return;
  const double mean = total.sum / arguments.values;
  const double variance = rectify(total.squares / arguments.values - mean * mean);
  if (arguments.kind == TotalKind::statistics) total = {mean, variance};
  if (arguments.first != nullptr)
    static_cast<Element*>(arguments.first)[result] = Element(static_cast<float>(total.sum));
  if (arguments.second != nullptr) arguments.second[result] = static_cast<float>(total.squares);
  if (arguments.statistics != nullptr) {
    arguments.statistics[result] = {static_cast<float>(mean),
                                    static_cast<float>(1 / sqrt(variance + arguments.epsilon))};
  }
}

}  // namespace faltung::cuda
