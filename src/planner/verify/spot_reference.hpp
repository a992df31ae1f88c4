// Single outputs of test tensors, recomputed in float64 from the definition. It shares no code with
// the kernels, so that one mistake cannot sit on both sides of a check.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "planner/verify/test_tensors.hpp"

namespace faltung {

struct Spot {
  Dims index;
  double value = 0;
  /// The root of the sum of the squared terms: the size to expect had nothing cancelled.
  double magnitude = 0;
  /// The sum of the terms' magnitudes.
  double total = 0;
};

/// The spots that have been computed, by all that they depend on. They take longer than the rest of
/// a check, and need no device.
struct References {
  std::map<std::string, std::vector<Spot>> spots;
};

/// Every element of an output if that takes about `multiply_adds` or fewer. Otherwise at least
/// `least` of them: the corners, and random ones that favour the borders.
std::vector<Spot> reference_spots(const TestTensors& test_tensors, Operand written,
                                  double multiply_adds, std::int64_t least, std::uint64_t seed);

}  // namespace faltung
