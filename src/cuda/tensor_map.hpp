// Describes tensors to Hopper's copy engine.
#pragma once

#include "cuda/driver.hpp"
#include "cuda/gpu.hpp"

namespace faltung::cuda {

/// Throws Error.
TensorMapper make_tensor_mapper(const Context& context, const TileSpec& spec);

}  // namespace faltung::cuda
