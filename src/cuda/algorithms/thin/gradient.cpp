// The host side of gradient.cuh.
#include <algorithm>

#include "cuda/algorithms/thin/thin.hpp"
#include "problem/checked.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {
namespace {

struct ThinGradientParams {
  ThinInputTile tile;
  /// The sets of warps that take different pixels.
  int k_slices;
  int buffers;
};

class ThinGradient final : public KernelFamilyOf<ThinGradientParams, ThinLayout>, Thin {
 public:
  ThinGradient(const Problem& problem, const Correlation& correlation, const GpuLimits& limits,
               bool is_swapped)
      : Thin(correlation, limits, true,
             !is_swapped && correlation.block.prologue_kind.coefficient_bytes != 0),
        problem_(problem),
        is_swapped_(is_swapped) {}

  Naming naming() const override { return {"tile={}x{}x{}x{},sums={}x{},crews={},buffers={}"}; }

  std::vector<ThinGradientParams> configs() const override {
    const Correlation& c = correlation();
    const int row_tiles = ceil_div(c.fan_in * c.taps() + 1, 16);
    // Only copies that bypass the registers run in the background.
    const int most_buffers = c.element_bytes() == 2 && c.out.has_contiguous_channels() ? 2 : 1;
    std::vector<ThinGradientParams> all;
    for (const auto& [n, d, h, w] : tiles_for(c, 8, 32, 1024)) {
      for (const int columns : column_tile_choices()) {
        for (int rows = 1; rows <= std::min(row_tiles, 5); ++rows) {
          for (const int warps : {4, 8, 16}) {
            const int k_slices = std::max(1, warps / ceil_div(row_tiles, rows));
            for (int buffers = 1; buffers <= most_buffers; ++buffers)
              all.push_back({{{n, d, h, w}, rows, columns}, k_slices, buffers});
          }
        }
      }
    }
    return all;
  }

 private:
  std::optional<ThinLayout> layout_of(const ThinGradientParams& params) const override {
    const Correlation& c = correlation();
    const int bytes = c.element_bytes();
    const int k_slices = params.k_slices;
    std::optional<ThinShape> begun = shape_for_thin_inputs(params.tile, 1);
    if (!begun || params.tile.extents[3] % 8 != 0 || params.buffers > 2) return std::nullopt;
    ThinShape& shape = *begun;
    shape.is_swapped = is_swapped_ ? 1 : 0;
    shape.stage.warps = k_slices * shape.row_warps();
    shape.stage.buffers = params.buffers;
    (is_swapped_ ? shape.stage.out : shape.stage.in).prologue = c.block.prologue_kind;
    if (shape.stage.warps > most_warps || shape.pixels() % (2 * chunk()) != 0) return std::nullopt;
    const int loading = shape.stage.out.copies_directly(bytes) ? 44 : 72;
    const Block block{
        shape.stage.threads(),
        std::max(56, loading + shape.row_tiles * (4 * shape.column_tiles + 4)),
        std::max(shape.stage.size() * bytes, 4 * shape.columns() * shape.sum_pitch())};
    const auto tiling = c.tiling(shape.axes, slices(shape), shape.stage.out.images);
    if (!tiling || resident_blocks(block, limits()) == 0) return std::nullopt;

    const double rows = shape.row_tiles;
    const double columns = shape.column_tiles;
    const double loads = rows * 16 / bytes;
    const Cost step{16 + loads + 8 * rows + columns * (bytes == 4 ? 2 : 0.5) + rows * columns,
                    1.5 * loads + 2 * columns, 2 * rows * columns * cycles_per_chunk};
    const double sums = 4 * rows * columns;
    const Cost round =
        staging_cost(c, shape.stage) + ceil_div(shape.pixels(), 2 * chunk() * k_slices) * step;
    const bool overlaps = shape.stage.buffers == 2 && shape.stage.out.copies_directly(bytes);
    const LongSum sum{slices(shape),
                      block,
                      tiling->count,
                      overlaps ? round : in_turns(round, shape.stage.warps, limits()),
                      {200 + sums * (3 + 50.0 / k_slices), 3 * sums, 0, 128 * sums / k_slices,
                       1 + 0.3 * k_slices},
                      partial_bytes_of(c)};
    return {{shape, *tiling, split(sum, limits())}};
  }

  ExecutablePtr plan_layout(Gpu& gpu, const ThinLayout& layout) const override {
    const auto& [shape, tiling, estimate] = layout;
    GradientArguments arguments = gradient_arguments(correlation(), tiling, estimate);
    arguments.partials.weights = std::get<Correlation>(offer_correlation(problem_)).filter;
    return plan_gradient(gpu, problem_, arguments,
                         {"algorithms/thin/gradient.cuh",
                          instance_of("thin_gradient", correlation().dtype, shape), estimate},
                         {.sums_bias = !is_swapped_, .swaps_images = is_swapped_});
  }

  const Problem& problem_;
  bool is_swapped_;
};

}  // namespace

FamilyOffer thin_gradient(const Problem& problem, const Correlation& correlation,
                          const GpuLimits& limits) {
  const bool has_thin_x = correlation.fan_in <= correlation.fan_out;
  if (correlation.block.prologue_kind.moves_pixels())
    return "its gradient takes no prologue that moves pixels";
  if (has_thin_x) return std::make_unique<ThinGradient>(problem, correlation, limits, false);
  if (std::ranges::any_of(correlation.axes, [](const Window& one) { return one.stride > 1; }))
    return "a strided filter gradient needs few channels in x";
  // The sum then runs over the pixels of x, and meets zeros around dy.
  if (!correlation.math.allow_transforms)
    return "with few channels in dy, it needs allow_transforms";
  if (block_parts(problem).bias_gradient) return "with few channels in dy, it has no side outputs";
  Correlation swapped = correlation;
  reverse(swapped);
  return std::make_unique<ThinGradient>(problem, swapped, limits, true);
}

}  // namespace faltung::cuda
