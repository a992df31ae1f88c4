// Random contents for a tensor of any size: a short block that repeats through memory. The host
// can then tell any element's value without holding the tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "faltung/problem.hpp"
#include "runtime/backend.hpp"

namespace faltung {

class Pattern {
 public:
  /// Values in [-1, 1), for a buffer of `elements`. Each operand has its own prime period, so that
  /// neither a wrong stride nor a long sum falls into step with the repetition.
  static Pattern random(DType dtype, Operand operand, std::int64_t elements, std::uint64_t seed);
  /// The same, times `largest` and rounded to integers.
  static Pattern integers(DType dtype, Operand operand, std::int64_t elements, std::uint64_t seed,
                          double largest);
  /// As in a network: bell-shaped, and for x after a ReLU.
  static Pattern typical(DType dtype, Operand operand, std::int64_t elements, std::uint64_t seed);
  static Pattern constant(DType dtype, std::int64_t elements, double value);
  static Pattern not_a_number(DType dtype, std::int64_t elements);

  std::int64_t period() const { return std::ssize(values_); }
  /// One period, as stored and as numbers.
  const std::vector<std::byte>& bytes() const { return bytes_; }
  const std::vector<double>& values() const { return values_; }

  void fill(Backend& backend, std::byte* memory, std::size_t bytes) const;

 private:
  Pattern(DType dtype, std::vector<double> values);

  std::vector<double> values_;
  std::vector<std::byte> bytes_;
};

/// Sets every bit, which reads as NaN in all four types.
void poison(Backend& backend, std::byte* memory, std::size_t bytes);

}  // namespace faltung
