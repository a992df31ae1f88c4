// Strided backward-data as a forward pass for each phase of the output. A launch then has all of a
// block's sums for one phase, so that each weight that it loads serves several times as many.
#pragma once

#include "cuda/tiling/correlation.hpp"
#include "cuda/tiling/kernel_family.hpp"

namespace faltung::cuda {

using FamilyMaker = std::function<std::unique_ptr<const KernelFamily>(const Correlation&)>;

/// The sweeps that `make` gives. If the strides divide the filter, its configs also come with the
/// suffix ",by_phase". They must have no suffix of their own.
std::unique_ptr<const KernelFamily> also_by_phase(const Correlation& correlation,
                                                  const FamilyMaker& make);

}  // namespace faltung::cuda
