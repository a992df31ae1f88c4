// States a pass as matrix products that gather their factors: one, or for strided backward-data
// one for each phase.
#pragma once

#include <array>
#include <vector>

#include "cuda/algorithms/implicit_gemm/arguments.hpp"
#include "cuda/tiling/correlation.hpp"

namespace faltung::cuda {

inline constexpr Index most_gemm_elements = Index{1} << 30;
inline constexpr int sector_bytes = 32;

/// Without their addresses, tiles and splits. No tensor may span more than most_gemm_elements.
std::vector<GemmArguments> products_of(const Correlation& c);

/// The one with the most terms.
const GemmArguments& longest_of(const std::vector<GemmArguments>& products);

void set_digit(GemmIndex& index, int digit, int extent, Index image_step, Index other_step);

/// How many of the last axes have to be tested for padding.
int count_padded_axes(const Correlation& c, const std::vector<GemmArguments>& products);

/// How a warp loads single elements of one factor.
struct GemmLoads {
  bool is_along_terms;
  double sectors;
};

/// For the image and the second factor, in rounds of that many terms.
std::array<GemmLoads, 2> choose_loads(const GemmArguments& product, int element_bytes, int depth);

}  // namespace faltung::cuda
