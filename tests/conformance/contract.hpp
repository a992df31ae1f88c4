// What docs/problems.md promises of a result. The bounds are written out here, apart from the
// library's, so that loosening those fails the tests.
#pragma once

#include <string>
#include <vector>

#include "support/test_data.hpp"

namespace faltung::test {

class Contract {
 public:
  Contract(const Problem& problem, Data data, OperandValues operands);

  /// The first thing that is wrong with a result, or nothing.
  std::string find_breach(const Values& result) const;
  const Expectation& expected() const { return expected_; }

 private:
  void free_outputs_of_spoiled_filter(OperandValues operands);
  bool is_kept(std::size_t at, double result) const;
  std::string find_breach_of_norm(const Values& result) const;

  Problem problem_;
  Data data_;
  Expectation expected_;
  /// Those that may also be NaN, since a filter's NaN or infinity can meet padding for them.
  std::vector<bool> may_be_nan_;
};

}  // namespace faltung::test
