// The host side of implicit_gemm.cuh. It serves f32 and f64, where NVIDIA's kernels sum in chains
// too long for the window contract, and any type when nothing else may run.
#include <algorithm>

#include "cuda/algorithms/implicit_gemm/product_kernel.hpp"
#include "cuda/tiling/plans.hpp"

namespace faltung::cuda {
namespace {

ProductKernel gemm_kernel(const Correlation& c, const std::vector<GemmArguments>& products,
                          ProductTile tile, const GpuLimits& limits) {
  const auto [image, second] = choose_loads(longest_of(products), c.element_bytes(), gemm_depth);
  const GemmShape shape{tile[0], tile[1], count_padded_axes(c, products),
                        image.is_along_terms ? 1 : 0, second.is_along_terms ? 1 : 0};
  const int real_bytes = std::max(c.element_bytes(), 4);
  const int threads = shape.threads();
  const Block block{threads, real_bytes == 8 ? 248 : (threads == 256 ? 128 : 168),
                    shape.reals() * real_bytes + shape.places() * GemmShape::place_bytes};

  const double image_loads = double(shape.rows) * gemm_depth / threads;
  const double second_loads = double(shape.columns) * gemm_depth / threads;
  const double sectors = image_loads * image.sectors + second_loads * second.sectors;
  const Cost per_round{
      .instructions = 64.0 * gemm_depth * (real_bytes == 8 ? limits.f64_ratio : 1) + 80 +
                      11 * image_loads + 6 * second_loads,
      .cache_cycles = 16.0 * real_bytes + 3 * (image_loads + second_loads) + sectors / 2,
      .bytes =
          (image_loads + second_loads) * warp_size * c.element_bytes() + sectors * sector_bytes / 4,
      .trips = 0.1};
  const Cost per_block{.instructions = 2000, .bytes = 64.0 * warp_size * real_bytes, .trips = 2};
  return {"algorithms/implicit_gemm/implicit_gemm.cuh",
          instance_of("implicit_gemm", c.dtype, shape),
          tile,
          gemm_depth,
          block,
          per_round,
          per_block};
}

FamilyOffer implicit_gemm_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer offered = offer_correlation(problem, most_gemm_elements);
  const auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  return products_for(problem, *c, on_cuda_cores(), limits);
}

}  // namespace

ProductCores on_cuda_cores() {
  static constexpr std::array<ProductTile, 5> tiles{
      {{128, 128}, {256, 64}, {128, 64}, {64, 64}, {128, 32}}};
  return {tiles, gemm_kernel};
}

std::unique_ptr<const Algorithm> make_implicit_gemm(Gpu& gpu) {
  return std::make_unique<RankedAlgorithm>(gpu, "implicit_gemm", implicit_gemm_for);
}

}  // namespace faltung::cuda
