// The two kernels that multiply gathered factors, as the host sees them.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/algorithms/implicit_gemm/products.hpp"
#include "cuda/tiling/kernel_family.hpp"

namespace faltung::cuda {

/// Rows and columns.
using ProductTile = std::array<int, 2>;

struct ProductKernel {
  std::string_view header;
  std::string function;
  ProductTile tile;
  /// The terms of a round.
  int depth;
  Block block;
  Cost per_round;
  Cost per_block;
  /// Of one split, so that its sums stay within their bound.
  Index most_rounds = std::numeric_limits<Index>::max();

  Index tiles_of(const GemmArguments& product) const;
  /// Fills in the product's tiles, and up to that many splits.
  void cut(GemmArguments& product, int splits) const;
  Kernel load(Gpu& gpu) const;
};

struct ProductCores {
  std::span<const ProductTile> tiles;
  /// For one of those. The products are all those of a plan.
  ProductKernel (*kernel)(const Correlation&, const std::vector<GemmArguments>&, ProductTile,
                          const GpuLimits&);

  /// Nothing for another tile, or if the kernel does not fit the GPU.
  std::optional<ProductKernel> find(const Correlation& c,
                                    const std::vector<GemmArguments>& products, ProductTile tile,
                                    const GpuLimits& limits) const;
};

ProductCores on_cuda_cores();
ProductCores on_tensor_cores();

/// Why their offsets cannot reach all of the problem, or nothing.
std::string refusal_to_gather(const Problem& problem);

/// A pass as a product for each phase.
FamilyOffer products_for(const Problem& problem, const Correlation& c, const ProductCores& cores,
                         const GpuLimits& limits);

}  // namespace faltung::cuda
