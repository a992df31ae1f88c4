// PyTorch's own kernels as a rival for the engine.
#pragma once

#include "exchange.hpp"

namespace faltung::python {

/// For the problems that faltung.torch poses. PyTorch has other kernels for transposed layers.
Engine with_host(const Engine& engine, const Exchange& exchange, const std::string& name,
                 bool is_transposed);

}  // namespace faltung::python
