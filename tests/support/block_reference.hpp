// A block in float64, as separate layers: it writes the padded image out, and hands that to the
// reference of plain problems.
#pragma once

#include <array>
#include <map>

#include "support/reference.hpp"

namespace faltung::test {

/// The output has its old values.
using BlockValues = std::map<Operand, Values>;

/// It fills in the values, the magnitudes and the totals.
Expectation block_reference(const Problem& problem, const BlockValues& operands);

/// The means and then the variances of an output.
std::pair<Values, Values> statistics_of(const Problem& problem, const Values& output);

/// The sums of an output and of its products with saved - saved_mean. Those of their magnitudes
/// follow.
std::array<Values, 4> gradient_sums_of(const Problem& problem, const BlockValues& operands,
                                       const Values& output);

}  // namespace faltung::test
