// Probes a plan for the ways in which kernels break the window contract although they are right on
// random data: a NaN reaches the wrong outputs, a sum is rounded before it is complete, or it is
// one long chain.
#pragma once

#include <string>

#include "planner/verify/test_tensors.hpp"

namespace faltung {

/// What is wrong, or nothing. The tensors have their old values again afterwards.
std::string probe_windows(TestTensors& test_tensors, const Executable& plan, void* workspace);

/// Leaves the references that the probes need in those of the tensors, and other values in them.
void compute_probes_ahead(TestTensors& test_tensors);

}  // namespace faltung
