// Runs a problem by way of a tidier one: copies inputs into the workspace where the two differ,
// runs the tidier problem, and copies its output back with whatever part of the epilogue it lacks.
#pragma once

#include "algorithm/algorithm.hpp"
#include "algorithm/copy.hpp"

namespace faltung {

/// `inner` may differ from `outer` in strides and alignment, in padding that it has moved into x,
/// and in lacking the bias and activation. If its output differs, it lacks beta too.
ExecutablePtr plan_staged(const Problem& outer, const Problem& inner, ExecutablePtr inner_plan,
                          const CopyPlanner& plan_copy);

}  // namespace faltung
