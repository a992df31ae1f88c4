// What the hosts of the two stacked kernels share.
#pragma once

#include "cuda/algorithms/dense/dense.hpp"
#include "cuda/algorithms/stacked/shape.hpp"

namespace faltung::cuda {

/// The one whose taps lie side by side in a product's columns.
inline int stacked_axis_of(const Correlation& c) { return c.axes[0].taps > 1 ? 0 : 1; }

/// Without those taps.
Correlation within_a_plane(Correlation c);

FamilyOffer stacked_sweep(const Correlation& correlation, const GpuLimits& limits);
FamilyOffer stacked_gradient(const Problem& problem, const Correlation& correlation,
                             const GpuLimits& limits);

}  // namespace faltung::cuda
