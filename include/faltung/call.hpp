// A problem with the addresses and the device of one run. For bindings, which name no operand.
#pragma once

#include <array>

#include "faltung/problem.hpp"

#pragma GCC visibility push(default)
namespace faltung {

/// In the order of Operand, with null for what a call has not. Outputs must be writable.
using OperandViews = std::array<const TensorView*, operand_count>;

/// Always valid: whatever makes one throws InvalidArgument on bad input. Alignments come from the
/// addresses.
class Call {
 public:
  Call(Pass pass, const OperandViews& views, const Options& options = {});
  /// The operands are those of Problem::transposed.
  static Call transposed(const OperandViews& views, const Options& options = {},
                         const Dims& output_padding = 0);

  const Problem& problem() const { return problem_; }
  const Tensors& tensors() const { return tensors_; }
  Device device() const { return device_; }

 private:
  Call(const Problem& problem, const OperandViews& views);

  Problem problem_;
  Tensors tensors_;
  Device device_;
};

}  // namespace faltung
#pragma GCC visibility pop
