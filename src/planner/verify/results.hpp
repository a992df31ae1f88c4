// What a run has left in one of the test tensors. A packed one stays on a device that can inspect
// it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/verify/spot_reference.hpp"

namespace faltung {

/// It holds until the next run.
class Results {
 public:
  Results(Backend& backend, const TestTensor& tensor);

  /// The offsets are those of TestTensor::offset_of.
  std::vector<double> at(std::vector<std::int64_t> offsets) const;
  std::vector<double> at(const std::vector<Spot>& spots) const;
  /// Among the tensor's elements.
  std::int64_t count_nans() const;
  /// Whether its margins and gaps still hold the pattern.
  bool is_all_else_intact() const;

 private:
  bool holds_pattern(std::span<const std::byte> bytes, std::size_t first) const;

  Backend& backend_;
  const TestTensor& tensor_;
  /// In elements from the start of its memory.
  std::int64_t begin_;
  std::int64_t end_;
  bool has_gaps_;
  /// Without it, `copy_` has all of the tensor's memory.
  Inspector* inspector_;
  std::vector<std::byte> copy_;
};

}  // namespace faltung
