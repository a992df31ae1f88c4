// States a pass as matrix products for implicit_gemm.cuh: one, or for strided backward-data
// one for each phase.
#pragma once

#include <vector>

#include "cuda/algorithms/implicit_gemm/arguments.hpp"
#include "cuda/tiling/correlation.hpp"

namespace faltung::cuda {

/// Without their addresses, tiles and splits. Every tensor must span fewer than 2^31 elements.
std::vector<GemmArguments> products_of(const Correlation& c);

/// How many of the last axes have to be tested for padding.
int count_padded_axes(const Correlation& c, const std::vector<GemmArguments>& products);

/// The offset of one row or term, from that of the first.
unsigned offset_in(const GemmIndex& index, unsigned number, unsigned GemmPlace::* tensor);

}  // namespace faltung::cuda
