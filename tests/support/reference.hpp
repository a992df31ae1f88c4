// The float64 reference of the tests. It shares no code with the kernels or the planner's check,
// and works the other way round: it lists every product of the forward pass once, and adds it to
// whichever tensor the pass writes.
#pragma once

#include "faltung/problem.hpp"
#include "support/host_tensor.hpp"

namespace faltung::test {

/// The output's member holds its old values.
struct OperandValues {
  Values x;
  Values w;
  Values y;
  Values bias;
};

struct Expectation {
  Values values;
  /// For each output, the root of the sum of its squared terms.
  Values magnitudes;
  /// For each output, the sum of the magnitudes of its terms.
  Values totals;
  /// The same of its products alone, before alpha.
  Values product_totals;
  /// Before the activation.
  Values sums;
};

double activated(Activation activation, double slope, double value);
/// dy times the derivative at z, and 0 where the activation is flat.
double gradient_through(Activation activation, double slope, double dy, double z);

/// For a problem with one output.
Expectation reference(const Problem& problem, const OperandValues& operands);

}  // namespace faltung::test
