// The vocabulary that kernels share: element types, vector loads and stores, and the epilogue.
// Device code includes no toolkit header, so that NVRTC alone can compile it.
#pragma once

#include "problem/geometry.hpp"

namespace faltung::cuda {

struct Float16 {
  Float16() = default;
  explicit Float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  operator float() const {
    float value = 0;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }

  static void unpack(unsigned pair, float& low, float& high) {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(low), "=f"(high)
        : "r"(pair));
  }
  static unsigned pack(float low, float high) {
    unsigned pair = 0;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  unsigned short bits;
};

struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  operator float() const { return __uint_as_float(unsigned{bits} << 16U); }

  static void unpack(unsigned pair, float& low, float& high) {
    low = __uint_as_float(pair << 16U);
    high = __uint_as_float(pair & 0xffff0000U);
  }
  static unsigned pack(float low, float high) {
    unsigned pair = 0;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  unsigned short bits;
};

/// The type that arithmetic on an element type uses.
template <class Element>
using ComputeType = decltype(Element() * 1.0F);

template <class Word, int Count>
struct alignas(sizeof(Word) * Count) Words {
  Word at[Count];
};

/// `Count` neighbouring elements in the compute type. They move in one aligned access.
template <class Element, int Count>
struct Vector {
  static constexpr bool in_pairs = sizeof(Element) == 2 && Count % 2 == 0;

  /// Zeros, and no access, unless `present`.
  static Vector load(const Element* from, bool present = true) {
    Vector vector;
    if constexpr (in_pairs) {
      Words<unsigned, Count / 2> words{};
      if (present) words = *reinterpret_cast<const decltype(words)*>(from);
#pragma unroll
      for (int i = 0; i < Count; i += 2) {
        Element::unpack(words.at[i / 2], vector.at[i], vector.at[i + 1]);
      }
    } else {
      Words<Element, Count> words{};
      if (present) words = *reinterpret_cast<const decltype(words)*>(from);
#pragma unroll
      for (int i = 0; i < Count; ++i) vector.at[i] = words.at[i];
    }
    return vector;
  }

  void store(Element* to) const {
    if constexpr (in_pairs) {
      Words<unsigned, Count / 2> words;
#pragma unroll
      for (int i = 0; i < Count; i += 2) words.at[i / 2] = Element::pack(at[i], at[i + 1]);
      *reinterpret_cast<decltype(words)*>(to) = words;
    } else {
      Words<Element, Count> words;
#pragma unroll
      for (int i = 0; i < Count; ++i) words.at[i] = Element(at[i]);
      *reinterpret_cast<decltype(words)*>(to) = words;
    }
  }

  ComputeType<Element> at[Count];
};

/// Each of them keeps a NaN.
template <class Real>
Real activate(Epilogue::Function function, Real value) {
  if (function == Epilogue::relu) return value < 0 ? 0 : value;
  // NOLINTNEXTLINE(modernize-use-std-numbers)
  if (function == Epilogue::gelu) return value * erfc(value * Real(-0.70710678118654752)) / 2;
  if (function == Epilogue::silu) return value / (1 + exp(-value));
  return value;
}

/// Writes one output. `bias` points at its own value, or is null.
template <class Element, class Real>
void finish(const Epilogue& epilogue, Real sum, const Element* bias, Element& out) {
  Real value = Real(epilogue.alpha) * sum;
  if (epilogue.beta != 0) value += Real(epilogue.beta) * out;
  if (bias != nullptr) value += *bias;
  out = Element(activate(epilogue.activation, ComputeType<Element>(value)));
}

}  // namespace faltung::cuda
