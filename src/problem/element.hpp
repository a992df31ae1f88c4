// The four element types on the host, with conversions that round to nearest even.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "faltung/tensor.hpp"

namespace faltung {

struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    const std::uint32_t rounded = wide + 0x7fffU + ((wide >> 16U) & 1U);
    bits = static_cast<std::uint16_t>((is_nan ? wide | 0x400000U : rounded) >> 16U);
  }
  operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

  std::uint16_t bits;
};

struct Float16 {
  Float16() = default;
  explicit Float16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffffU;
    std::uint32_t narrow = 0;
    if (magnitude >= std::bit_cast<std::uint32_t>(65536.0F)) {
      narrow = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (magnitude < std::bit_cast<std::uint32_t>(0x1p-14F)) {
      // Floats just above 0.5 are spaced like subnormal halves, so the addition does the rounding.
      narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
               std::bit_cast<std::uint32_t>(0.5F);
    } else {
      narrow = (magnitude - exponent_gap + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
    }
    bits = static_cast<std::uint16_t>(narrow | ((wide >> 16U) & 0x8000U));
  }
  operator float() const {
    const std::uint32_t magnitude = bits & 0x7fffU;
    const std::uint32_t normal = (magnitude << 13U) + exponent_gap * (magnitude >= 0x7c00U ? 2 : 1);
    const auto subnormal =
        std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    return std::bit_cast<float>((magnitude < 0x400U ? subnormal : normal) | (bits & 0x8000U)
                                                                                << 16U);
  }

  /// The difference between the exponent biases of f32 and f16, in f32's exponent field.
  static constexpr std::uint32_t exponent_gap = (127U - 15U) << 23U;

  std::uint16_t bits;
};

/// The type that arithmetic on an element type uses.
template <class Element>
using ComputeType = std::conditional_t<std::is_same_v<Element, double>, double, float>;

template <class Element, class Real>
Element narrow_to(Real value) {
  return static_cast<Element>(static_cast<ComputeType<Element>>(value));
}

/// Calls `visitor` with a value of the type that `dtype` names.
template <class Visitor>
decltype(auto) visit_element(DType dtype, const Visitor& visitor) {
  if (dtype == DType::f64) return visitor(double{});
  if (dtype == DType::f32) return visitor(float{});
  if (dtype == DType::f16) return visitor(Float16{});
  return visitor(BFloat16{});
}

/// The same for a type and that of its sums, which is itself or f32.
template <class Visitor>
decltype(auto) visit_elements(DType terms, DType sums, const Visitor& visitor) {
  return visit_element(terms, [&]<class Element>(Element element) {
    if constexpr (sizeof(Element) == 2) {
      if (sums == DType::f32) return visitor(element, float());
    }
    return visitor(element, element);
  });
}

}  // namespace faltung
