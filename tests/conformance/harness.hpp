// Holds the configs of every algorithm in a registry against the reference.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "algorithm/algorithm.hpp"
#include "runtime/backend.hpp"
#include "support/workbench.hpp"

namespace faltung::test {

/// What is wrong with a plan's results, or nothing. It runs on every kind of Data, and twice
/// over for a deterministic problem.
std::string find_fault(Backend& backend, const Problem& problem, const Executable& plan,
                       std::uint64_t seed);

/// Of the configs that have GPU kernels of their own, and on a CPU of the kinds of Data.
enum class Coverage : std::uint8_t { share, all };

class Harness {
 public:
  Harness(Backend& backend, Registry registry, Coverage coverage = Coverage::share);

  /// Adds a test failure for each config that is wrong, on the problem or on a block around it.
  void check(const Problem& problem, std::uint64_t seed);
  /// Where the full reference would take too long: holds each algorithm's first config to a sample.
  void check_by_sample(const Problem& problem, std::uint64_t seed);

  /// How many configs of each algorithm have run, so that a test can insist that they did.
  int runs_of(const std::string& algorithm) { return runs_[algorithm]; }
  std::vector<std::string> algorithms() const;

 private:
  void check_alone(const Problem& problem, std::uint64_t seed);
  std::vector<ExecutablePtr> plan_parts(const Config& config);

  Backend& backend_;
  Coverage coverage_;
  std::vector<const Algorithm*> algorithms_;
  /// Solves the parts of rewrites, and owns the algorithms.
  Workbench bench_;
  std::map<std::string, int> runs_;
};

}  // namespace faltung::test
