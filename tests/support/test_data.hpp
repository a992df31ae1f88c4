// Values for the operands of a test: random ones, and what real data has besides.
#pragma once

#include <cstdint>
#include <string_view>

#include "problem/operands.hpp"
#include "support/reference.hpp"

namespace faltung::test {

/// A pass's image is x, or dy in backward-data and in the bias gradient. Its filter is the other
/// factor.
enum class Data : std::uint8_t {
  /// Uniform in [-1, 1).
  random,
  /// Large enough that the half types must round their sums.
  integers,
  /// `random` of the same seed, with NaNs and infinities here and there in the image.
  specks,
  /// Silence, masks, spikes and no-data values, in the image and in the filter.
  wide_range,
  /// One value that is no integer in each operand, and holes in the image.
  level,
  /// NaNs and infinities here and there in the filter.
  spoiled_filter,
  /// An image of infinities, or one with many NaNs.
  overflowed,
};

std::string_view to_string(Data data);

Operand filter_of(Pass pass);

Values& values_of(OperandValues& operands, Operand operand);

/// Rounded to the problem's type. The output gets its old values.
OperandValues draw(const Problem& problem, Data data, std::uint64_t seed);

}  // namespace faltung::test
