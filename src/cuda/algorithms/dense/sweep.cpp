// The host side of sweep.cuh.
#include <algorithm>
#include <numeric>

#include "cuda/algorithms/dense/dense.hpp"
#include "cuda/tiling/by_phase.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// Over all phases. Their sums take half as many registers.
constexpr int most_columns = 256;
constexpr int most_held_weights = 9;
constexpr int most_steps = 72;

class DenseSweep final : public Dense {
 public:
  using Dense::Dense;

  Naming naming() const override { return {"tile={}x{}x{}x{},channels={},teams={}"}; }

  std::vector<DenseParams> configs() const override {
    const Correlation& c = correlation();
    std::vector<DenseParams> all;
    for (const auto& [n, d, h, w] : tiles_up_to(most_columns)) {
      for (const int products : {1, 2, 3, 4, 8}) {
        const int channels = products * 2 * chunk();
        if (channels > round_up(c.fan_in, 4 * chunk())) continue;
        for (int warpgroups = 1; warpgroups <= (c.fan_out > warpgroup_rows ? 2 : 1); ++warpgroups)
          all.push_back({{n, d, h, w}, channels, warpgroups});
      }
    }
    return all;
  }

 private:
  std::optional<DenseLayout> layout_of(const DenseParams& params) const override {
    const Correlation& c = correlation();
    std::optional<DenseShape> begun = begin_shape(params);
    if (!begun || begun->warpgroups > 2 || begun->in.channels % (2 * chunk()) != 0)
      return std::nullopt;
    DenseShape& shape = *begun;
    shape.products = std::min(shape.steps(), most_held_weights);
    while (shape.steps() % shape.products != 0) --shape.products;
    if (shape.products < 2 || shape.stretch() > most_steps || !lay_out_outputs(shape))
      return std::nullopt;
    if (!can_finish(c, shape.out, shape.storing_warpgroups())) return std::nullopt;
    const auto block = fit_buffers(shape, shape.in.size, shape.warpgroups * shape.out.size);
    const auto tiling = c.tiling(shape.axes, channel_tiles(shape), shape.in.images);
    if (!block || !tiling || packing_threads(shape) * shape.taps() >= most_position)
      return std::nullopt;

    const Index slots = Index{resident_blocks(*block, limits())} * limits().multiprocessors;
    const Index tiles = ceil_div<Index>(tiling->count, slots);
    const double bytes = 16.0 * double(packing_threads(shape)) * shape.taps();
    const CostEstimate estimate{double(ceil_div<Index>(tiling->count, tiles)), *block,
                                double(tiles) * tile_cost(shape) + Cost{200, 0, 0, 0, 2},
                                packing_seconds(bytes, limits())};
    return {{shape, *tiling, estimate}};
  }

  // The output tile has a pixel for each column of each phase.
  bool lay_out_outputs(DenseShape& shape) const {
    const Correlation& c = correlation();
    const SharedTile& in = shape.in;
    const int channels = std::min(warpgroup_rows, round_up(c.fan_out, 16));
    const Extents tile{in.images, shape.axes[0].tile, shape.axes[1].tile, shape.axes[2].tile};
    const auto out = lay_out_tile(
        c.out, {tile, channels, std::gcd(c.fan_out, channels), tile[3], true, chunk()});
    if (!out) return false;
    int last = (in.images - 1) * in.image_pitch;
    for (int axis = 0; axis < 3; ++axis)
      last += (tile[axis + 1] / shape.axes[axis].upsample - 1) * in.pitches[axis];
    shape.columns = round_up(last / chunk() + 1, 8);
    if (shape.columns * shape.phases() > most_columns) return false;

    SharedTile& smem = shape.out = *out;
    const int pixel = smem.pitches[2];
    smem.image_pitch = in.image_pitch / chunk() * pixel;
    smem.size = shape.columns * pixel;
    for (int axis = 2; axis >= 0; --axis) {
      smem.pitches[axis] = in.pitches[axis] / chunk() * pixel;
      smem.phases[axis] = shape.axes[axis].upsample;
      smem.phase_pitches[axis] = smem.size;
      smem.size *= smem.phases[axis];
    }
    return true;
  }

  Cost tile_cost(const DenseShape& shape) const {
    const Correlation& c = correlation();
    const Cost weights{1, 4, 0, 16 * warp_size, 0.4 / shape.products};
    const Cost round = shape.steps() * (product_cost(shape.columns) + weights) + Cost{40};
    const double eights = shape.columns * shape.phases() / 8.0;
    const Cost writing =
        shape.epilogue_kind.passes() * moving_cost(c.out, shape.out, warpgroup_threads, false);
    const Cost loading = moving_cost(c.in, shape.in, shape.producers() * warpgroup_threads, true);
    return mean_cost(shape, rounds(shape) * (loading + Cost{40}),
                     rounds(shape) * round + writing + Cost{150 + 11 * eights, 2 * eights});
  }

  int rounds(const DenseShape& shape) const {
    return ceil_div(correlation().fan_in, shape.in.channels);
  }

  int channel_tiles(const DenseShape& shape) const {
    return correlation().groups *
           ceil_div(correlation().fan_out, shape.warpgroups * warpgroup_rows);
  }

  Index packing_threads(const DenseShape& shape) const {
    return Index{channel_tiles(shape)} * shape.warpgroups * rounds(shape) * shape.steps() /
           shape.taps() * warpgroup_threads;
  }

  ExecutablePtr plan_layout(Gpu& gpu, const DenseLayout& layout) const override {
    const auto& [shape, tiling, estimate] = layout;
    return plan_sweep(
        gpu, correlation(), tiling,
        with_moments_by_tile({"algorithms/dense/sweep.cuh",
                              instance_of("dense", correlation().dtype, shape), estimate},
                             tiling, shape.storing_warpgroups() * warpgroup_threads / warp_size),
        dense_packing(correlation(), shape, packing_threads(shape)));
  }
};

}  // namespace

FamilyOffer dense_sweep(const Correlation& correlation, const GpuLimits& limits) {
  return also_by_phase(correlation, [&](const Correlation& one) {
    return std::make_unique<DenseSweep>(one, limits);
  });
}

}  // namespace faltung::cuda
