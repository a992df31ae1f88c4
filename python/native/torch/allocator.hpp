// Workspace and tuning's tensors from PyTorch's allocator.
#pragma once

#include "exchange.hpp"

namespace faltung::python {

/// On a GPU the engine then holds nothing between runs, as torch.compile's CUDA graphs demand.
Allocator allocator_of(const Exchange& exchange);

}  // namespace faltung::python
