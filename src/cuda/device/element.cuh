// The vocabulary that kernels share: element types, vector loads and stores, and the epilogue.
// Device code includes no toolkit header, so that NVRTC alone can compile it.
#pragma once

#include "cuda/device/access.cuh"
#include "cuda/device/arguments.hpp"
#include "cuda/device/window.hpp"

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
  static unsigned pack_rectified(float low, float high) {
    unsigned pair = 0;
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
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
  static unsigned pack_rectified(float low, float high) {
    unsigned pair = 0;
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  unsigned short bits;
};

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;

template <bool IsFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

/// The type that arithmetic on an element type uses.
template <class Element>
using ComputeType = decltype(Element() * 1.0F);

/// `Count` neighbouring elements in the compute type. They move in aligned accesses of up to 16
/// bytes.
template <class Element, int Count>
struct Vector {
  static constexpr int bytes = Count * sizeof(Element);

  /// From global memory, as load_global() does it.
  static __forceinline__ Vector load(const Element* from, bool present = true) {
    if constexpr (bytes > 16) {
      using Half = Vector<Element, Count / 2>;
      const Half halves[2] = {Half::load(from, present), Half::load(from + Count / 2, present)};
      Vector vector;
#pragma unroll
      for (int i = 0; i < Count; ++i) vector.at[i] = halves[i / (Count / 2)].at[i % (Count / 2)];
      return vector;
    } else {
      return of(load_global<bytes>(from, present));
    }
  }

  static __forceinline__ Vector of(const Bits<bytes>& bits) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if constexpr (sizeof(Element) == 8) {
        vector.at[i] = __hiloint2double(int(bits.at[2 * i + 1]), int(bits.at[2 * i]));
      } else if constexpr (sizeof(Element) == 4) {
        vector.at[i] = __uint_as_float(bits.at[i]);
      } else {
        float pair[2];
        Element::unpack(bits.at[i / 2], pair[0], pair[1]);
        vector.at[i] = pair[i % 2];
      }
    }
    return vector;
  }

  __forceinline__ Bits<bytes> bits() const {
    Bits<bytes> bits;
#pragma unroll
    for (int word = 0; word < parts_of(bytes, 4); ++word) {
      if constexpr (sizeof(Element) == 8) {
        bits.at[word] = word % 2 == 0 ? __double2loint(at[word / 2]) : __double2hiint(at[word / 2]);
      } else if constexpr (sizeof(Element) == 4) {
        bits.at[word] = __float_as_uint(at[word]);
      } else {
        bits.at[word] = Element::pack(at[2 * word], at[smaller(2 * word + 1, Count - 1)]);
      }
    }
    return bits;
  }

  ComputeType<Element> at[Count];
};

/// It does not branch, so that the loads of several values overlap.
__forceinline__ float read_stored(const void* data, StoredAs type, Index at, float fallback) {
  const bool is_half = type > StoredAs::f32;
  const Bits<4> word = load_global<4>(static_cast<const float*>(data) + at, type == StoredAs::f32);
  const Bits<2> half = load_global<2>(static_cast<const Float16*>(data) + at, is_half);
  const float narrow = type == StoredAs::f16 ? Vector<Float16, 1>::of(half).at[0]
                                             : Vector<BFloat16, 1>::of(half).at[0];
  if (is_half) return narrow;
  return type == StoredAs::f32 ? __uint_as_float(word.at[0]) : fallback;
}

__forceinline__ float read_coefficient(const Coefficients& from, int image, int channel,
                                       float fallback) {
  return read_stored(from.data, from.type,
                     image * from.image_stride + channel * from.channel_stride, fallback);
}

template <class Real>
__forceinline__ bool is_finite(Real value) {
  return value - value == 0;  // NOLINT(misc-redundant-expression)
}

}  // namespace faltung::cuda
