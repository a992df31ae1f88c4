// The host side of outputs.cuh.
#include <algorithm>
#include <numeric>

#include "cuda/algorithms/thin/thin.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr int most_patch_columns = 64;
// The inputs under a patch are unrolled.
constexpr int most_reach = 128;
constexpr int most_round_channels = 256;

struct ThinOutputsParams {
  Extents tile;
  /// In whole turns of the phases.
  int patch_depth;
  int patch_height;
  int channels;
  int row_tiles;
};

class ThinOutputs final : public KernelFamilyOf<ThinOutputsParams, ThinLayout>, Thin {
 public:
  ThinOutputs(const Correlation& correlation, const GpuLimits& limits)
      : Thin(correlation, limits, false, correlation.epilogue_kind().finishes_tiles()),
        unfolded_(correlation) {}

  Naming naming() const override { return {"tile={}x{}x{}x{},patch={}x{},channels={},rows={}"}; }

  std::vector<ThinOutputsParams> configs() const override {
    const auto& axes = unfolded_.axes;
    const int phases = std::min(axes[0].upsample * axes[1].upsample, most_patch_columns) *
                       std::min(axes[2].upsample, most_patch_columns);
    const auto patches = [&](int axis) {
      return axes[axis].taps > axes[axis].upsample ? std::vector{1, 2, 4} : std::vector{1};
    };
    std::vector<ThinOutputsParams> all;
    if (phases > most_patch_columns) return all;
    for (const auto& [n, d, h, w] :
         tiles_for(unfolded_, 8 * axes[2].upsample, 64 * phases, 2048 * phases)) {
      for (const int depth : patches(0)) {
        for (const int height : patches(1)) {
          for (const int channels : channel_choices()) {
            for (const int rows : {1, 2, 4})
              all.push_back({{n, d, h, w}, depth, height, channels, rows});
          }
        }
      }
    }
    return all;
  }

 private:
  std::vector<int> channel_choices() const {
    const int steps = ceil_div(unfolded_.fan_in, 2 * chunk());
    std::vector<int> choices;
    for (const int most : {1, 2, 4, 8})
      choices.push_back(ceil_div(steps, ceil_div(steps, most)) * 2 * chunk());
    choices.erase(std::ranges::unique(choices).begin(), choices.end());
    return choices;
  }

  std::optional<ThinLayout> layout_of(const ThinOutputsParams& params) const override {
    const Correlation& c = correlation();
    std::optional<ThinShape> begun = shape_of(params);
    if (!begun) return std::nullopt;
    ThinShape& shape = *begun;
    shape.stage.warps = ceil_div(shape.patches(), 16 * shape.row_tiles);
    const int bytes = c.element_bytes();
    const int loading = shape.stage.in.copies_directly(bytes) ? 44 : 72;
    const Block block{shape.stage.threads(),
                      std::max(56, loading + shape.row_tiles * (4 * shape.column_tiles + 3)),
                      shape.stage.size() * bytes + steps(shape) * shape.step_bytes()};
    const auto tiling = c.tiling(shape.axes, 1, shape.stage.out.images);
    if (!tiling || shape.stage.warps > most_warps || resident_blocks(block, limits()) == 0 ||
        packed_words(shape) >= most_position) {
      return std::nullopt;
    }
    const CostEstimate estimate{double(tiling->count), block,
                                in_turns(tile_cost(shape), shape.stage.warps, limits()),
                                packing_seconds(4 * double(packed_words(shape)), limits())};
    return {{shape, *tiling, estimate}};
  }

  std::optional<ThinShape> shape_of(const ThinOutputsParams& params) const {
    const Correlation& c = correlation();
    const Extents tile = params.tile;
    const std::array turns{params.patch_depth, params.patch_height, 1};
    const int channels = params.channels;
    if (!is_modest(unfolded_, tile) || channels % (2 * chunk()) != 0 ||
        channels > most_round_channels || params.row_tiles > 4) {
      return std::nullopt;
    }
    ThinShape shape{{}, {}, c.fan_out, folded(), params.row_tiles};
    shape.epilogue_kind = c.epilogue_kind();
    const int column_step = tile[3] * c.axes[2].stride / unfolded_.axes[2].upsample;
    Extents inputs = tile;
    Extents outputs = tile;
    outputs[3] *= folded();
    for (int axis = 0; axis < 3; ++axis) {
      const Window& window = unfolded_.axes[axis];
      const int size = turns.at(axis) * window.upsample;
      if (tile[axis + 1] % size != 0) return std::nullopt;
      const int run = axis == 2 ? column_run_of(c.in, true, column_step) : 1;
      shape.patch[axis] = unfolded_.window(axis, size, window.taps, run);
      shape.axes[axis] = c.window(axis, outputs[axis + 1], 1, run);
      inputs[axis + 1] = unfolded_.window(axis, tile[axis + 1], 1, run).all_inputs();
      if (shape.reach(axis) < 1) return std::nullopt;
    }
    const int columns = shape.patch_pixels() * shape.channels;
    shape.column_tiles = ceil_div(columns, 8);
    if (columns > most_patch_columns || shape.reach() > most_reach) return std::nullopt;
    if (!c.math.allow_transforms && shape.has_zero_weights()) return std::nullopt;
    const int planes = c.out.image.channels;
    const auto in = lay_out_tile(c.in, {inputs, channels, channels, column_step, true, chunk()});
    const bool holds_pixels = shape.epilogue_kind.finishes_tiles();
    const auto out =
        lay_out_tile(c.out, {outputs, planes, planes, outputs[3], holds_pixels, chunk()});
    if (!in || !out || !can_finish(c, *out, 1)) return std::nullopt;
    shape.stage = {*in, *out};
    shape.stage.in.prologue = c.block.prologue_kind;
    return shape;
  }

  Cost tile_cost(const ThinShape& shape) const {
    const Correlation& c = correlation();
    const int threads = shape.stage.threads();
    const double rows = shape.row_tiles;
    const double columns = shape.column_tiles;
    const double conflicts = std::gcd(c.axes[2].stride, 8);
    const Cost input{rows + columns + rows * columns, 4 * rows * conflicts + 2 * columns,
                     2 * rows * columns * cycles_per_chunk};
    const double copies = steps(shape) * shape.step_bytes() / 16.0 / threads;
    const Cost round = moving_cost(c.in, shape.stage.in, threads, true) +
                       copies * Cost{4, 8, 0, 16 * warp_size} + Cost{100} +
                       steps(shape) * shape.reach() * input;
    return rounds(shape) * round +
           shape.epilogue_kind.passes() * moving_cost(c.out, shape.stage.out, threads, false) +
           Cost{100 + 40 * rows + columns * (50 + 20 * rows), 8 * rows * columns};
  }

  int steps(const ThinShape& shape) const { return shape.stage.in.channels / (2 * chunk()); }
  int rounds(const ThinShape& shape) const {
    return ceil_div(unfolded_.fan_in, shape.stage.in.channels);
  }
  Index packed_words(const ThinShape& shape) const {
    return Index{rounds(shape)} * steps(shape) * shape.step_bytes() / 4;
  }

  ExecutablePtr plan_layout(Gpu& gpu, const ThinLayout& layout) const override {
    const auto& [shape, tiling, estimate] = layout;
    const DType dtype = correlation().dtype;
    ThinShape plain = packing_shape(shape);
    plain.stage.in.channels = shape.stage.in.channels;
    return plan_sweep(
        gpu, correlation(), tiling,
        with_moments_by_tile(
            {"algorithms/thin/outputs.cuh", instance_of("thin_outputs", dtype, shape), estimate},
            tiling, shape.stage.warps),
        Packing{instance_of("thin_outputs_filter", dtype, plain), packed_words(shape), 4});
  }

  Correlation unfolded_;
};

}  // namespace

FamilyOffer thin_outputs(const Correlation& correlation, const GpuLimits& limits) {
  return std::make_unique<ThinOutputs>(correlation, limits);
}

}  // namespace faltung::cuda
