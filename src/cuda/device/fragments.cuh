// Operands of the tensor cores, from shared memory. A chunk is 16 bytes of the summed axis.
#pragma once

#include "cuda/device/warp.cuh"

namespace faltung::cuda {

template <class Element>
inline constexpr int chunk_length = 16 / sizeof(Element);

template <class Element>
inline constexpr int word_length = 4 / sizeof(Element);

/// The row of a that a lane names when the summed axis is contiguous, and where in it.
inline int row_of_lane() { return lane_number() % 16; }

template <class Element>
int column_of_lane() {
  return lane_number() / 16 * chunk_length<Element>;
}

/// Neighbouring elements as one word of an operand. `element(i)` gives each as a float.
template <class Element, class Source>
__forceinline__ unsigned word_of(const Source& element) {
  if constexpr (is_same<Element, float>) {
    return round_to_tf32(__float_as_uint(element(0)));
  } else {
    return Element::pack(element(0), element(1));
  }
}

/// The bits of a word that belong to its elements i for which `keeps(i)` holds.
template <class Element, class Keeps>
__forceinline__ unsigned mask_of(const Keeps& keeps) {
  if constexpr (is_same<Element, float>) {
    return keeps(0) ? ~0U : 0;
  } else {
    return (keeps(0) ? 0xffffU : 0) | (keeps(1) ? 0xffff0000U : 0);
  }
}

template <int Rows, int Columns>
__forceinline__ void clear(float (&sums)[Rows][Columns][4]) {
#pragma unroll
  for (int i = 0; i < Rows * Columns * 4; ++i) sums[i / 4 / Columns][i / 4 % Columns][i % 4] = 0;
}

/// As multiply(), but only into the sums i for which `keeps(i)` holds.
template <class Element, int Chunks, class Keeps>
__forceinline__ void multiply_some(float (&sums)[4], const unsigned* a, const unsigned* b,
                                   const Keeps& keeps) {
  float all[4] = {sums[0], sums[1], sums[2], sums[3]};
  multiply<Element, Chunks>(all, a, b);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = keeps(i) ? all[i] : sums[i];
}

/// Two elements of two bytes, each from the low half of a word.
__forceinline__ unsigned pair_of(unsigned low, unsigned high) {
  return __byte_perm(low, high, 0x5410U);
}

/// An operand whose summed axis runs across the rows in memory, two chunks deep. It is the a of one
/// product, or the b of two.
template <class Element, bool IsA>
class Turned {
  static constexpr bool is_wide = is_same<Element, float>;

 public:
  /// `row_at(k)` is the address of row k.
  template <class RowAt>
  __forceinline__ explicit Turned(const RowAt& row_at) {
#pragma unroll
    for (int i = 0; i < (is_wide ? 2 : 1); ++i)
      rows_[i] = row_at(row_number(i)) + (is_wide ? lane_number() / 4 : 0);
  }

  /// Rows k without `is_present(k)` then read the eight zeros at `zeros_at(k)`, at every offset.
  template <class IsPresent, class ZerosAt>
  __forceinline__ void blank(const IsPresent& is_present, const ZerosAt& zeros_at) {
#pragma unroll
    for (int i = 0; i < (is_wide ? 2 : 1); ++i) {
      scales_[i] = is_present(row_number(i)) ? 1 : 0;
      if (scales_[i] == 0) rows_[i] = zeros_at(row_number(i));
    }
  }

  /// Eight columns at each of two offsets.
  __forceinline__ Words<unsigned, 4> load(int first, int second) const {
    if constexpr (is_wide) {
      const auto word = [&](int row, int offset) {
        return __float_as_uint(rows_[row][offset * scales_[row]]);
      };
      if constexpr (IsA) return {word(0, first), word(0, second), word(1, first), word(1, second)};
      return {word(0, first), word(1, first), word(0, second), word(1, second)};
    } else {
      const int is_second = IsA ? lane_number() / 8 % 2 : lane_number() / 16;
      return load_matrices<4, true>(rows_[0] + (is_second * (second - first) + first) * scales_[0]);
    }
  }

 private:
  static __forceinline__ int row_number(int i) {
    const int lane = lane_number();
    if constexpr (is_wide) return lane % 4 + 4 * i;
    return IsA ? lane % 8 + lane / 16 * 8 : lane % 16;
  }

  const Element* rows_[is_wide ? 2 : 1];
  int scales_[2] = {1, 1};
};

/// An operand that is all ones, which makes a product the sum of the other.
template <class Element>
__forceinline__ Words<unsigned, 4> ones() {
  const unsigned word = word_of<Element>([](int) { return 1.0F; });
  return {word, word, word, word};
}

}  // namespace faltung::cuda
