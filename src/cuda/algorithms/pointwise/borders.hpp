// In backward-data, the ends of an image that lie past its last patch.
#pragma once

#include "cuda/algorithms/algorithms.hpp"

namespace faltung::cuda {

/// Adds launches that write those to a plan that writes all else. The problem has no bias.
ExecutablePtr with_borders(Gpu& gpu, const Problem& problem, ExecutablePtr patches);

}  // namespace faltung::cuda
