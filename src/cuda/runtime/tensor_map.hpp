// Describes tensors to TMA.
#pragma once

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/gpu.hpp"

namespace faltung::cuda {

/// Throws Error.
TensorMapper make_tensor_mapper(const Context& context, const TileSpec& spec);

}  // namespace faltung::cuda
