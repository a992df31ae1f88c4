// The strided copy with an epilogue that rewrites are made of.
#pragma once

#include "cuda/kernels/arguments.hpp"
#include "cuda/kernels/element.cuh"

namespace faltung::cuda {

/// `Counter` is as narrow as the element count allows, since 64-bit division is slow.
template <class Element, class Counter, int Rank>
void copy(const CopyArguments& arguments) {
  for (Index number = Index{blockIdx.x} * blockDim.x + threadIdx.x; number < arguments.count;
       number += Index{gridDim.x} * blockDim.x) {
    auto rest = static_cast<Counter>(number);
    Index to = 0;
    Index from = 0;
    Index bias = 0;
    bool present = true;
#pragma unroll
    for (int place = 0; place < Rank; ++place) {
      const CopyAxis& axis = arguments.axes[place];
      const Index index = place + 1 == Rank ? rest : rest % static_cast<Counter>(axis.extent);
      rest /= static_cast<Counter>(axis.extent);
      const Index source = index - axis.shift;
      present = present && source >= 0 && source < axis.from_extent;
      to += index * axis.to_stride;
      from += present ? source * axis.from_stride : 0;
      bias += index * axis.bias_stride;
    }
    const auto* biases = static_cast<const Element*>(arguments.bias);
    finish(
        arguments.epilogue,
        Vector<Element, 1>::load(static_cast<const Element*>(arguments.from) + from, present).at[0],
        biases == nullptr ? nullptr : biases + bias, static_cast<Element*>(arguments.to)[to]);
  }
}

}  // namespace faltung::cuda
