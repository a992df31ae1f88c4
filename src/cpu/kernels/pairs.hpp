// The product of indirect.hpp in bf16. Two adjoining channels take the place of one float, in the
// image and in the packed filter, and AVX-512 BF16 multiplies both in one instruction.
#pragma once

#include "cpu/kernels/indirect.hpp"

namespace faltung::cpu {

/// The sums of one chain then stay within what the rounding of a result leaves of bf16's bound.
inline constexpr Index most_paired_terms = 16384;

struct PairKernels {
  /// Whole sums. The output's pixels hold bf16.
  void (*multiply)(const IndirectProduct&);
  /// The same by that instruction, or null without it. It takes subnormal numbers for 0.
  void (*multiply_natively)(const IndirectProduct&);
  /// The least biased exponent of what the first pixels read, zeros aside.
  int (*least_exponent)(const IndirectInput&, Index pixels);
};

/// Whether factors with those least exponents give no subnormal number in any sum of products.
/// Both kernels then give the same bits.
constexpr bool stay_normal(int first, int second) {
  constexpr int bias = 127;
  constexpr int fraction_bits = 7;
  return first > 0 && second > 0 && first + second - 2 * (bias + fraction_bits) >= 1 - bias;
}

PairKernels pair_kernels();

}  // namespace faltung::cpu
