// Decides whether a plan's results on test tensors are right.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "faltung/engine.hpp"
#include "planner/verify/spot_reference.hpp"
#include "planner/verify/test_tensors.hpp"

namespace faltung {

/// Raise it whenever the checks get stricter. A stored verdict of an earlier version does not
/// count.
inline constexpr std::uint64_t checker_version = 3;

struct CheckEffort {
  double multiply_adds;
  std::int64_t least_spots;
  /// The share of the error bound that a result may use.
  double share_of_bound;
};

/// A winner keeps clear of the bound, since other data and another sample give another error.
inline constexpr CheckEffort winner_check{0x1p22, 128, 0.85};
inline constexpr CheckEffort full_check{0x1p25, 256, 1};

class Checker {
 public:
  Checker(const TestTensors& test_tensors, const CheckEffort& effort, std::uint64_t seed);

  Verdict check(const Executable& plan, void* workspace) const;

 private:
  struct Output {
    const TestTensor& tensor;
    /// How a verdict's reason starts.
    std::string label;
    std::vector<Spot> spots;
  };

  const TestTensors& test_tensors_;
  double bound_;
  std::vector<Output> outputs_;
};

}  // namespace faltung
