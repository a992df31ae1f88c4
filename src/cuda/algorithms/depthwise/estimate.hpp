// Counts the instructions, registers and cache traffic of the depthwise kernels.
#pragma once

#include <optional>

#include "cuda/algorithms/depthwise/shape.hpp"
#include "cuda/tiling/correlation.hpp"
#include "cuda/tiling/cost_estimate.hpp"

namespace faltung::cuda {

/// Nothing if the tile is too large. `lanes` matters to a gradient alone.
std::optional<CostEstimate> depthwise_estimate(const Correlation& correlation,
                                               const DepthwiseShape& shape, const Tiling& tiling,
                                               int lanes, const GpuLimits& limits);

/// The words of a packed filter.
Index packed_words(const Correlation& correlation, const DepthwiseShape& shape);

/// For a sweep that leaves moments, whose tiling counts a tile for all `lanes`.
SummingWalk summing_walk(const Correlation& correlation, const Tiling& tiling, int lanes,
                         const GpuLimits& limits);

}  // namespace faltung::cuda
