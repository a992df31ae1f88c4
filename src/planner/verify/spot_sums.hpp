// The sum behind one output of test tensors, before any epilogue, in float64 from the definition.
#pragma once

#include <vector>

#include "planner/verify/spot_reference.hpp"

namespace faltung {

double value_at(const TestTensor& tensor, const Dims& index);

/// `fallback` if the problem has no such operand. `at` starts with the sample and the channel.
double coefficient_at(const TestTensors& test_tensors, Operand operand, const Dims& at,
                      double fallback);

double activated(Activation activation, double slope, double value);

/// The position of the image whose value lies at `at` in the padding, or -1 for a zero.
std::int64_t position_in_image(PaddingMode mode, std::int64_t at, std::int64_t size);

class SpotSums {
 public:
  explicit SpotSums(const TestTensors& test_tensors);

  /// Both fill in a spot that has its index, and give it the square of its magnitude.
  void convolve(Spot& spot) const;
  void sum_channel(Spot& spot) const;

 private:
  const TestTensors& test_tensors_;
  /// The values of the image's pattern after the input activation.
  std::vector<double> image_;
};

}  // namespace faltung
