// Holds a block's mean and variance against the output that the same run has stored.
#pragma once

#include <string>

#include "planner/verify/results.hpp"

namespace faltung {

/// What is wrong, or nothing. It recomputes two of them.
std::string check_statistics(const TestTensors& test_tensors, const Results& output);

/// The same for the sums of a norm's gradient.
std::string check_gradient_sums(const TestTensors& test_tensors, const Results& output);

}  // namespace faltung
