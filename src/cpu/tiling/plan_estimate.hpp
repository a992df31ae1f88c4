// An algorithm whose configs are weighed by laying out their plans, short of making them.
#pragma once

#include <functional>

#include "algorithm/algorithm.hpp"

namespace faltung::cpu {

struct PlanEstimate {
  /// Until the last thread is done.
  double cycles;
  /// The scratch memory of one task.
  double task_bytes;
  std::function<ExecutablePtr()> make;
};

class EstimatedAlgorithm : public Algorithm {
 public:
  explicit EstimatedAlgorithm(double cache_bytes) : cache_bytes_(cache_bytes) {}

  Offer make_offer(const Problem& problem) const final;
  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& parts) const final;

 protected:
  /// Names and parameters alone, for a convolution that is not empty.
  virtual Offer list_configs(const Problem& problem) const = 0;
  virtual PlanEstimate estimate(const Problem& problem, const Config& config) const = 0;

  double cache_bytes() const { return cache_bytes_; }

 private:
  double cache_bytes_;
};

}  // namespace faltung::cpu
