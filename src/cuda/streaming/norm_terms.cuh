// What a norm computes for each channel.
#pragma once

#include "algorithm/norm_terms.hpp"
#include "cuda/device/warp.cuh"
#include "cuda/streaming/arguments.hpp"

namespace faltung::cuda {

using faltung::NormGradientArguments;
using faltung::NormTableArguments;

inline void norm_table(const NormTableArguments& arguments) {
  const NormGeometry& geometry = arguments.geometry;
  const auto at = static_cast<int>(blockIdx.x * streaming_threads + threadIdx.x);
  if (at >= geometry.row()) return;
  const int sample = at / geometry.channels;
  const int channel = at % geometry.channels;
  const float variance = arguments.variances[at / geometry.group_channels];
  arguments.write(at, 1 / sqrtf(variance + arguments.epsilon),
                  read_coefficient(arguments.weight, sample, channel, 1),
                  read_coefficient(arguments.bias, sample, channel, 0));
}

/// `Lanes` threads share a group.
template <int Lanes>
void norm_gradient_terms(const NormGradientArguments& arguments) {
  const NormGeometry& geometry = arguments.geometry;
  const Index thread = Index{blockIdx.x} * streaming_threads + threadIdx.x;
  const Index group = thread / Lanes * geometry.group_channels;
  const int first = group < geometry.row() ? static_cast<int>(group + thread % Lanes) : 0;
  const int end = group < geometry.row() ? static_cast<int>(group) + geometry.group_channels : 0;
  double sum = 0;
  double product = 0;
  for (int at = first; at < end; at += Lanes) {
    sum += double{arguments.scales[at]} * arguments.sums[at];
    product += double{arguments.scales[at]} * arguments.products[at];
  }
  sum = add_over_neighbours<Lanes>(sum);
  product = add_over_neighbours<Lanes>(product);
  if (thread < arguments.parameters) arguments.write_parameters(static_cast<int>(thread));
  for (int at = first; at < end; at += Lanes) arguments.write_terms(at, sum, product);
}

}  // namespace faltung::cuda
