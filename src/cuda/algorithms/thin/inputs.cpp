// The host side of inputs.cuh.
#include <algorithm>

#include "cuda/algorithms/thin/thin.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

struct ThinInputsParams {
  ThinInputTile tile;
  int warps;
};

class ThinInputs final : public KernelFamilyOf<ThinInputsParams, ThinLayout>, Thin {
 public:
  ThinInputs(const Correlation& correlation, const GpuLimits& limits)
      : Thin(correlation, limits, true, correlation.block.prologue_kind.coefficient_bytes != 0) {}

  Naming naming() const override { return {"tile={}x{}x{}x{},sums={}x{},warps={}"}; }

  std::vector<ThinInputsParams> configs() const override {
    std::vector<ThinInputsParams> all;
    for (const auto& [n, d, h, w] : tiles_for(correlation(), 8, 32, 1024)) {
      for (const int columns : column_tile_choices()) {
        for (const int rows : {1, 2, 4}) {
          for (const int warps : {4, 7, 8}) all.push_back({{{n, d, h, w}, rows, columns}, warps});
        }
      }
    }
    return all;
  }

 private:
  std::optional<ThinLayout> layout_of(const ThinInputsParams& params) const override {
    const Correlation& c = correlation();
    const int bytes = c.element_bytes();
    std::optional<ThinShape> begun = shape_for_thin_inputs(params.tile, 8 / bytes);
    if (!begun || params.warps > most_warps || !can_finish(c, begun->stage.out, 1))
      return std::nullopt;
    ThinShape& shape = *begun;
    shape.stage.warps = params.warps;
    shape.stage.in.prologue = c.block.prologue_kind;
    const int table_size = shape.steps(bytes) * 2 * chunk() / shape.run;
    const int passes = ceil_div(shape.pixels(), 16 * shape.row_tiles * shape.stage.warps);
    // The compiler keeps the weights of a few steps from pass to pass.
    const int held = passes > 1 && shape.steps(bytes) <= 3 ? shape.steps(bytes) : 0;
    const Block block{shape.stage.threads(),
                      std::max(56, 36 + 2 * held * shape.column_tiles +
                                       shape.row_tiles * (4 * shape.column_tiles + 10)),
                      shape.stage.size() * bytes + 4 * (shape.columns() + table_size)};
    const auto tiling = c.tiling(shape.axes, slices(shape), shape.stage.out.images);
    if (!tiling || resident_blocks(block, limits()) == 0 || packed_words(shape) >= most_position)
      return std::nullopt;
    const CostEstimate estimate{
        double(tiling->count), block,
        in_turns(staging_cost(c, shape.stage) + Cost{50} + passes * pass_cost(shape),
                 shape.stage.warps, limits()),
        packing_seconds(4 * double(packed_words(shape)), limits())};
    return {{shape, *tiling, estimate}};
  }

  Cost pass_cost(const ThinShape& shape) const {
    const int bytes = correlation().element_bytes();
    const double rows = shape.row_tiles;
    const double columns = shape.column_tiles;
    const double loads = 2 * rows * 8 / (shape.run * bytes);
    const Cost step{4 + 2.4 * loads + columns / 2 + rows * columns,
                    1.5 * loads * std::max(1, shape.run * bytes / 4) + 2 * columns,
                    2 * rows * columns * cycles_per_chunk, 0, 0.05};
    return shape.steps(bytes) * step +
           Cost{20 * rows + columns * (1 + 10 * rows), bytes * rows * columns};
  }

  Index packed_words(const ThinShape& shape) const {
    return Index{slices(shape)} * shape.steps(correlation().element_bytes()) *
           ceil_div(shape.column_tiles, 2) * warp_size * 4;
  }

  ExecutablePtr plan_layout(Gpu& gpu, const ThinLayout& layout) const override {
    const auto& [shape, tiling, estimate] = layout;
    const DType dtype = correlation().dtype;
    return plan_sweep(gpu, correlation(), tiling,
                      with_moments_by_tile({"algorithms/thin/inputs.cuh",
                                            instance_of("thin_inputs", dtype, shape), estimate},
                                           tiling, shape.stage.warps),
                      Packing{instance_of("thin_inputs_filter", dtype, packing_shape(shape)),
                              packed_words(shape), 4});
  }
};

}  // namespace

FamilyOffer thin_inputs(const Correlation& correlation, const GpuLimits& limits) {
  return std::make_unique<ThinInputs>(correlation, limits);
}

}  // namespace faltung::cuda
