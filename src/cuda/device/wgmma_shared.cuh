// wgmma with both operands in shared memory.
#pragma once

#include "cuda/device/wgmma.cuh"

namespace faltung::cuda {

// The chain of widths expands this where it is used.
#undef FALTUNG_WGMMA
#define FALTUNG_WGMMA(shape, sums, tail)                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" shape " {" sums                           \
               "}, %64, %65, 1, 1, 1" tail tail ";"                                          \
               : FALTUNG_SUMS_4(0), FALTUNG_SUMS_4(4), FALTUNG_SUMS_4(8), FALTUNG_SUMS_4(12) \
               : "l"(a), "l"(b), "n"(0), "n"(0), "n"(0), "n"(0))

template <class Element, int Columns>
__forceinline__ void start_shared_instruction(float (*d)[4], unsigned long a, unsigned long b) {
  FALTUNG_FROM_8("%0, %1, %2, %3")
}

/// As start_product(). The rows of both operands' squares run along the summed axis.
template <class Element, int Columns>
__forceinline__ void start_shared_product(WgmmaSums& sums, const Squares& a, unsigned a_bytes,
                                          const Squares& b, unsigned b_bytes) {
  static_assert(Columns % 8 == 0 && Columns <= 256);
  constexpr int eights = Columns > 128 ? Columns / 16 : Columns / 8;
  const unsigned long rows = a.descriptor_at(a_bytes, 0);
  start_shared_instruction<Element, 8 * eights>(sums.at, rows, b.descriptor_at(b_bytes, 0));
  if constexpr (Columns > 128) {
    start_shared_instruction<Element, Columns - 8 * eights>(sums.at + eights, rows,
                                                            b.descriptor_at(b_bytes, eights));
  }
}

}  // namespace faltung::cuda
