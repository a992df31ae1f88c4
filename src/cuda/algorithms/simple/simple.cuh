// Every problem, without workspace, by the plain sums.
#pragma once

#include "cuda/device/arguments.hpp"
#include "cuda/device/epilogue.cuh"

namespace faltung::cuda {

template <class Element>
void finish_at(const SimpleArguments& arguments, const Position& at, double sum) {
  const auto* bias = static_cast<const Element*>(arguments.bias);
  if (bias != nullptr) bias += at.channel * arguments.geometry.bias_stride;
  const OutputWalk& walk = arguments.walk;
  Epilogue epilogue = arguments.epilogue;
  sum = arguments.sources.epilogue.applied_to<Element>(epilogue.alpha * sum, at);
  epilogue.alpha = 1;
  finish(epilogue, sum, bias,
         static_cast<Element*>(arguments.out)[walk.origin + offset_of(at, walk.strides)]);
}

template <class Element, int Prologue, bool IsGathered>
auto image_of(const SimpleArguments& arguments) {
  using Activate = PrologueOp<Element, Prologue>;
  const ImageSources& sources = arguments.sources.image;
  if constexpr (IsGathered) {
    return GatheredImage<Element, Activate>{sources, {arguments.input_slope}};
  } else {
    const auto activate = [slope = arguments.input_slope](double value) {
      return Prologue == 0 ? value : Activate{slope}(value);
    };
    return PlainImage<Element, decltype(activate)>{static_cast<const Element*>(sources.first),
                                                   sources.strides, activate};
  }
}

/// The forward or backward-data pass, with a thread for each output.
template <class Element, bool Backward, int Prologue, bool IsGathered>
void simple_image(const SimpleArguments& arguments) {
  const OutputWalk& walk = arguments.walk;
  for (Index number = Index{blockIdx.x} * simple_threads + threadIdx.x; number < walk.count;
       number += Index{gridDim.x} * simple_threads) {
    const Position at = position_of(number, walk.channels, walk.space, walk.channels_last);
    finish_at<Element>(
        arguments, at,
        image_sum<Backward>(arguments.geometry, image_of<Element, Prologue, IsGathered>(arguments),
                            static_cast<const Element*>(arguments.second), at));
  }
}

/// The filter or bias gradient, with a block for each output. It sums in a fixed order.
template <class Element, class Out, int Prologue, bool IsGathered>
void simple_filter(const SimpleArguments& arguments) {
  __shared__ double partials[simple_threads];
  const OutputWalk& walk = arguments.walk;
  const int thread = static_cast<int>(threadIdx.x);
  const auto x = image_of<Element, Prologue, IsGathered>(arguments);
  const bool has_x = arguments.sources.image.first != nullptr;
  int lanes = 1;
  while (lanes < simple_threads && lanes * Index{16} <= arguments.geometry.axes[2].out) lanes *= 2;
  for (Index number = blockIdx.x; number < walk.count; number += gridDim.x) {
    const Position at = position_of(number, walk.channels, walk.space, walk.channels_last);
    partials[thread] = filter_sum(arguments.geometry, has_x ? &x : nullptr,
                                  static_cast<const Element*>(arguments.second), at, thread / lanes,
                                  simple_threads / lanes, thread % lanes, lanes);
    for (int half = simple_threads / 2; half > 0; half /= 2) {
      __syncthreads();
      if (thread < half) partials[thread] += partials[thread + half];
    }
    if (thread == 0) finish_at<Out>(arguments, at, partials[0]);
    __syncthreads();
  }
}

}  // namespace faltung::cuda
