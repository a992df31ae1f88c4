// The strided copies with an epilogue that rewrites are made of.
#pragma once

#include "cuda/device/arguments.hpp"
#include "cuda/device/epilogue.cuh"

namespace faltung::cuda {

/// In elements.
struct CopyOffsets {
  __forceinline__ void add(const CopyAxis& axis, Index index) {
    const Index source = index - axis.shift;
    present = present && source >= 0 && source < axis.from_extent;
    to += index * axis.to_stride;
    from += present ? source * axis.from_stride : 0;
    bias += index * axis.bias_stride;
  }

  Index to = 0;
  Index from = 0;
  Index bias = 0;
  bool present = true;
};

/// Finishes and writes neighbours along the first axis.
template <class Element, int Run>
__forceinline__ void finish_run(const CopyArguments& arguments, const CopyOffsets& at,
                                Vector<Element, Run> values) {
  using Real = ComputeType<Element>;
  using Values = Vector<Element, Run>;
  const Epilogue& epilogue = arguments.epilogue;
  Element* to = static_cast<Element*>(arguments.to) + at.to;
  const auto for_each = [&](const auto& change) {
#pragma unroll
    for (int i = 0; i < Run; ++i) values.at[i] = change(values.at[i], i);
  };
  for_each([alpha = Real(epilogue.alpha)](Real value, int) { return alpha * value; });
  if (epilogue.beta != 0) {
    const Values old = Values::load(to);
    for_each([&](Real value, int i) { return value + Real(epilogue.beta) * old.at[i]; });
  }
  if (arguments.bias != nullptr) {
    const Element* bias = static_cast<const Element*>(arguments.bias) + at.bias;
    const auto step = arguments.axes[0].bias_stride;
    if (step == 0) {
      for_each([own = Real(*bias)](Real value, int) { return value + own; });
    } else {
      for_each([&](Real value, int i) { return value + Real(bias[i * step]); });
    }
  }
  activate_all<Element>(epilogue, values.at);
  store_global<Values::bytes>(to, values.bits());
}

/// The first axis counts in runs. `Counter` is as narrow as their number allows, since 64-bit
/// division is slow.
template <class Element, class Counter, int Rank, int Run>
void copy(const CopyArguments& arguments) {
  for (Index number = Index{blockIdx.x} * blockDim.x + threadIdx.x; number < arguments.count;
       number += Index{gridDim.x} * blockDim.x) {
    auto rest = static_cast<Counter>(number);
    CopyOffsets at;
#pragma unroll
    for (int place = 0; place < Rank; ++place) {
      const CopyAxis& axis = arguments.axes[place];
      const Index index = place + 1 == Rank ? rest : rest % static_cast<Counter>(axis.extent);
      rest /= static_cast<Counter>(axis.extent);
      at.add(axis, place == 0 ? index * Run : index);
    }
    const auto* from = static_cast<const Element*>(arguments.from) + at.from;
    finish_run(arguments, at, Vector<Element, Run>::load(from, at.present));
  }
}

/// The first axis is contiguous in the destination and the second in the source, and nothing is
/// shifted. A block turns one square in shared memory, so that both move in runs.
template <class Element, int FromRun, int ToRun>
void transpose(const CopyArguments& arguments) {
  constexpr unsigned side = transposed_side;
  constexpr int loads = side * side / FromRun / copy_threads;
  __shared__ ComputeType<Element> square[side][side + 1];
  const CopyAxis* axes = arguments.axes;
  CopyOffsets corner;
  Index left[2];
  unsigned rest = blockIdx.x;
#pragma unroll
  for (int place = 0; place < 5; ++place) {
    const unsigned step = place < 2 ? side : 1;
    const unsigned count = (static_cast<unsigned>(axes[place].extent) + step - 1) / step;
    const Index index = Index{rest % count} * step;
    rest /= count;
    corner.add(axes[place], index);
    if (place < 2) left[place] = axes[place].extent - index;
  }

  const Element* from = static_cast<const Element*>(arguments.from) + corner.from;
  Vector<Element, FromRun> runs[loads];
#pragma unroll
  for (int i = 0; i < loads; ++i) {
    const unsigned first = (i * copy_threads + threadIdx.x) * FromRun;
    const Index row = first / side;
    runs[i] = Vector<Element, FromRun>::load(from + row * axes[0].from_stride + first % side,
                                             row < left[0] && first % side < left[1]);
  }
#pragma unroll
  for (int i = 0; i < loads * FromRun; ++i) {
    const unsigned first = (i / FromRun * copy_threads + threadIdx.x) * FromRun;
    square[first / side][first % side + i % FromRun] = runs[i / FromRun].at[i % FromRun];
  }
  __syncthreads();

  for (unsigned first = threadIdx.x * ToRun; first < side * side; first += copy_threads * ToRun) {
    const Index row = first % side;
    const Index column = first / side;
    if (row >= left[0] || column >= left[1]) break;
    Vector<Element, ToRun> values;
#pragma unroll
    for (int i = 0; i < ToRun; ++i) values.at[i] = square[row + i][column];
    const CopyOffsets at{corner.to + row + column * axes[1].to_stride, 0,
                         corner.bias + row * axes[0].bias_stride + column * axes[1].bias_stride};
    finish_run(arguments, at, values);
  }
}

}  // namespace faltung::cuda
