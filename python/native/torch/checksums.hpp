// Tells whether weights have changed. PyTorch's version counters miss writes through `.data`,
// through NumPy and from other processes, so this reads the memory.
#pragma once

#include "exchange.hpp"

namespace faltung::python {

/// Eight bytes for each CPU tensor, from its shape, its strides and all the memory that it spans.
/// For one of the `constant` class, if that is not None, the address stands for the memory.
/// A None in the place of a tensor gives zeros.
nb::bytes checksums(const Exchange& exchange, const nb::list& tensors, nb::handle constant);

}  // namespace faltung::python
