// Size arithmetic that throws instead of wrapping, and the helper that words such errors.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <utility>

#include "faltung/error.hpp"

namespace faltung {

template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) {
  throw InvalidArgument(fmt::format(message, std::forward<Args>(args)...));
}

inline std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) {
    reject("a size of {} + {} is too large, expected one that fits 63 bits", a, b);
  }
  return sum;
}

inline std::int64_t checked_mul(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) {
    reject("a size of {} * {} is too large, expected one that fits 63 bits", a, b);
  }
  return product;
}

// These three take a divisor above zero and a dividend of either sign.
template <class Int>
constexpr Int floor_div(Int a, Int b) {
  return a / b - (a % b < 0 ? 1 : 0);
}

template <class Int>
constexpr Int ceil_div(Int a, Int b) {
  return a / b + (a % b > 0 ? 1 : 0);
}

template <class Int>
constexpr Int round_up(Int a, Int b) {
  return ceil_div(a, b) * b;
}

}  // namespace faltung
