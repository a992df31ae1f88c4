// Counts NaNs or gathers elements, for the check. It shares no code with the kernels that it
// judges.
#pragma once

#include "cuda/device/access.cuh"
#include "cuda/runtime/inspection.hpp"

namespace faltung::cuda {

inline unsigned long long bits_at(const InspectionArguments& arguments, unsigned long long at) {
  if (arguments.element_bytes == 2) return static_cast<const unsigned short*>(arguments.memory)[at];
  if (arguments.element_bytes == 4) return static_cast<const unsigned*>(arguments.memory)[at];
  return static_cast<const unsigned long long*>(arguments.memory)[at];
}

inline void inspect(const InspectionArguments& arguments) {
  using Word = unsigned long long;
  const Word first = Word{blockIdx.x} * inspection_threads + threadIdx.x;
  const Word step = Word{gridDim.x} * inspection_threads;
  if (arguments.infinity == 0) {
    for (Word at = first; at < arguments.count; at += step)
      arguments.words[at] = bits_at(arguments, arguments.words[at]);
    return;
  }
  const Word without_sign = (Word{1} << (8 * arguments.element_bytes - 1)) - 1;
  __shared__ Word counts[inspection_threads];
  Word nans = 0;
  for (Word at = first; at < arguments.count; at += step)
    nans += (bits_at(arguments, at) & without_sign) > arguments.infinity ? 1 : 0;
  counts[threadIdx.x] = nans;
  if (__syncthreads_or(nans > 0 ? 1 : 0) != 0 && threadIdx.x == 0) {
    for (int thread = 1; thread < inspection_threads; ++thread) nans += counts[thread];
  }
  if (threadIdx.x == 0) arguments.words[blockIdx.x] = nans;
}

}  // namespace faltung::cuda
