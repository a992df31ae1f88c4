// The instructions that a warp runs together: shuffles, matrix loads and the tensor cores'
// products.
#pragma once

#include "cuda/device/element.cuh"

namespace faltung::cuda {

inline int lane_number() { return static_cast<int>(threadIdx.x % warp_size); }

/// Every lane gets the sum over the lanes that are a multiple of `Step` away from it.
template <int Step = 1, class Real>
__forceinline__ Real add_over_lanes(Real value) {
#pragma unroll
  for (int distance = warp_size / 2; distance >= Step; distance /= 2)
    value += __shfl_xor_sync(0xffffffffU, value, distance);
  return value;
}

/// Every lane gets the sum over its aligned group of `Lanes`.
template <int Lanes, class Real>
__forceinline__ Real add_over_neighbours(Real value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(0xffffffffU, value, distance);
  return value;
}

/// A zero that fills out an operand turns a NaN or an infinity in the other into NaN, in sums that
/// it is no term of. On such data a product has sums that are not finite in the whole of a row or
/// column, so a few of them tell when to compute it again with more care.
__forceinline__ bool warp_has_non_finite(float value) {
  return __any_sync(0xffffffffU, is_finite(value) ? 0 : 1) != 0;
}

/// The tensor cores would cut the low bits off, which biases every product. The largest floats are
/// left to that, since they would round to infinity.
__forceinline__ unsigned round_to_tf32(unsigned bits) {
  return fabsf(__uint_as_float(bits)) < __uint_as_float(0x7f7fe000U) ? (bits + 0x1000U) & ~0x1fffU
                                                                     : bits;
}

/// For one factor of a product whose other factor is cut. Their biases then cancel.
__forceinline__ unsigned round_away_to_tf32(unsigned bits) {
  return fabsf(__uint_as_float(bits)) < __uint_as_float(0x7f7fe000U) ? bits + 0x1fffU : bits;
}

/// Loads matrices of 8 rows of 16 bytes. Lanes 8m to 8m + 7 name the rows of matrix m.
template <int Count, bool IsTransposed = false>
__forceinline__ Words<unsigned, Count> load_matrices(const void* row) {
  Words<unsigned, Count> words;
  unsigned* to = words.at;
  const unsigned from = shared_address(row);
  if constexpr (IsTransposed) {
    static_assert(Count == 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  } else if constexpr (Count == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(from));
  }
  return words;
}

#define FALTUNG_MMA(shape, type, a, b, ...)                                                      \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " a ", " b \
      ", {%0, %1, %2, %3};"                                                                      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
      : __VA_ARGS__)
#define FALTUNG_DEEP(shape, type)                                                           \
  FALTUNG_MMA(shape, type, "{%4, %5, %6, %7}", "{%8, %9}", "r"(a[0]), "r"(a[1]), "r"(a[2]), \
              "r"(a[3]), "r"(b[0]), "r"(b[1]))
#define FALTUNG_SHALLOW(shape, type) \
  FALTUNG_MMA(shape, type, "{%4, %5}", "{%6}", "r"(a[0]), "r"(a[1]), "r"(b[0]))

/// sums += a b, for 16 rows of a and 8 columns of b, which are `Chunks` times 16 bytes deep. Each
/// chunk is two words of a and one of b. Lane l has columns 2 (l % 4) and the next of the sums, in
/// rows l / 4 and l / 4 + 8.
template <class Element, int Chunks>
__forceinline__ void multiply(float (&sums)[4], const unsigned* a, const unsigned* b) {
  if constexpr (Chunks == 2) {
    if constexpr (is_same<Element, float>) FALTUNG_DEEP("m16n8k8", "tf32");
    if constexpr (is_same<Element, Float16>) FALTUNG_DEEP("m16n8k16", "f16");
    if constexpr (is_same<Element, BFloat16>) FALTUNG_DEEP("m16n8k16", "bf16");
  } else {
    if constexpr (is_same<Element, float>) FALTUNG_SHALLOW("m16n8k4", "tf32");
    if constexpr (is_same<Element, Float16>) FALTUNG_SHALLOW("m16n8k8", "f16");
    if constexpr (is_same<Element, BFloat16>) FALTUNG_SHALLOW("m16n8k8", "bf16");
  }
}

}  // namespace faltung::cuda
