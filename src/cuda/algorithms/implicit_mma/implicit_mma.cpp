// The host side of implicit_mma.cuh. It takes what the kernels with tiles of an image cannot: large
// filters and strides, and odd sizes.
#include <algorithm>

#include "cuda/algorithms/implicit_gemm/product_kernel.hpp"
#include "cuda/algorithms/implicit_mma/shape.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/tiling/staging.hpp"

namespace faltung::cuda {
namespace {

// The tensor cores cut off each sum's last bits, and equal terms all lose the same.
constexpr Index most_mma_rounds = 1024;

// One of the two factors, as its lines and its terms step through it.
struct FactorView {
  const GemmIndex& lines;
  const GemmIndex& terms;
  unsigned GemmPlace::* term_step;
  unsigned group_stride;
  int alignment;
  int padded_axes;
};

// Whether the first digits of `along` go through aligned chunks, wholly inside the padding or
// outside.
bool has_chunks(const FactorView& view, bool along_terms, unsigned chunk) {
  unsigned others = view.group_stride | view.lines.origin.image | view.terms.origin.*view.term_step;
  unsigned length = 1;
  for (const bool is_terms : {false, true}) {
    bool may_continue = is_terms == along_terms;
    for (const GemmDigit& digit : (is_terms ? view.terms : view.lines).digits) {
      if (digit.extent.value == 1) continue;
      const unsigned step = is_terms ? digit.step.*view.term_step : digit.step.image;
      const auto moves = std::span(digit.step.space).last(view.padded_axes);
      may_continue &= step == length && std::ranges::count(moves, 0) == view.padded_axes;
      if (may_continue) {
        length *= digit.extent.value;
      } else {
        others |= step;
      }
    }
  }
  return view.alignment >= 16 && (length | others) % chunk == 0;
}

template <class ViewOf>
MmaFactor factor_of(const std::vector<GemmArguments>& products, int lines, const GemmLoads& loads,
                    int chunk, const ViewOf& view_of) {
  for (const bool along_terms : {true, false}) {
    const auto has_runs = [&](const GemmArguments& one) {
      return one.terms.count == 0 || has_chunks(view_of(one), along_terms, chunk);
    };
    if (std::ranges::all_of(products, has_runs)) return {lines, along_terms ? 1 : 0, 1};
  }
  return {lines, loads.is_along_terms ? 1 : 0, 0};
}

// Of a warp, for one round.
Cost gathering_cost(const MmaFactor& factor, const GemmLoads& loads, int padded_axes, int chunk,
                    int threads) {
  const double units = double(factor.lines) * mma_chunks / threads;
  const double rounding = chunk == 4 ? 12 : 0;
  if (factor.has_runs != 0)
    return units *
           Cost{10.0 + 4 * padded_axes + rounding, 12.0 + 2 * padded_axes, 0, 16 * warp_size};
  const double lines = std::max(1.5, loads.sectors / 2);
  return units * Cost{8 + chunk * (3.5 + 2.5 * padded_axes) + rounding,
                      6 + chunk * (lines + 0.4 * (1 + padded_axes)), 0,
                      16 * warp_size + chunk * loads.sectors * sector_bytes / 4};
}

ProductKernel mma_kernel(const Correlation& c, const std::vector<GemmArguments>& products,
                         ProductTile tile, const GpuLimits& /*limits*/) {
  const auto [rows, columns] = tile;
  const int chunk = 16 / c.element_bytes();
  const int depth = mma_chunks * chunk;
  const int padded_axes = count_padded_axes(c, products);
  const auto [image_loads, second_loads] =
      choose_loads(longest_of(products), c.element_bytes(), depth);
  const bool has_groups = c.groups > 1;
  const MmaFactor image =
      factor_of(products, rows, image_loads, chunk, [&](const GemmArguments& one) {
        return FactorView{one.rows,          one.terms,
                          &GemmPlace::image, has_groups ? one.group_strides.image : 0,
                          c.in.alignment,    padded_axes};
      });
  const MmaFactor second =
      factor_of(products, columns, second_loads, chunk, [&](const GemmArguments& one) {
        return FactorView{one.column_places,
                          one.terms,
                          &GemmPlace::other,
                          has_groups ? one.group_strides.second : 0,
                          c.is_gradient() ? c.out.alignment : c.filter_alignment,
                          0};
      });
  const int warp_columns = std::min(columns, 32);
  const int warp_rows = std::min(64, rows * columns / warp_columns / 4);
  const MmaShape shape{image, second, padded_axes, warp_rows, warp_columns};
  const int threads = shape.threads();
  const double sums = double(warp_rows) * warp_columns / warp_size;
  const Block block{threads, threads == 256 || sums < 64 ? 128 : 168, shape.shared_bytes(chunk)};

  const double fragments = mma_chunks / 2.0 * (warp_rows + warp_columns) / 16;
  const double mmas = mma_chunks / 2.0 * sums / 4;
  const Cost per_round =
      gathering_cost(image, image_loads, padded_axes, chunk, threads) +
      gathering_cost(second, second_loads, 0, chunk, threads) +
      Cost{40 + fragments + mmas, 4 * fragments, 2 * mmas * cycles_per_chunk, 0, 0.4};
  const Cost per_block{400 + 14 * sums, 5 * sums, 0, sums * warp_size * 4, 2};
  return {"algorithms/implicit_mma/implicit_mma.cuh",
          instance_of("implicit_mma", c.dtype, shape),
          tile,
          depth,
          block,
          per_round,
          per_block,
          most_mma_rounds};
}

FamilyOffer implicit_mma_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer offered = offer_correlation(problem, most_gemm_elements);
  const auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  if (std::string reason = tensor_core_refusal(*c, limits); !reason.empty()) return reason;
  return products_for(problem, *c, on_tensor_cores(), limits);
}

}  // namespace

ProductCores on_tensor_cores() {
  static constexpr std::array<ProductTile, 7> tiles{
      {{128, 128}, {128, 64}, {64, 128}, {64, 64}, {128, 32}, {32, 128}, {128, 16}}};
  return {tiles, mma_kernel};
}

std::unique_ptr<const Algorithm> make_implicit_mma(Gpu& gpu) {
  const std::initializer_list<std::string_view> uses{"cuda/algorithms/implicit_gemm/"};
  return std::make_unique<RankedAlgorithm>(gpu, "implicit_mma", implicit_mma_for, BlockParts{},
                                           uses);
}

}  // namespace faltung::cuda
