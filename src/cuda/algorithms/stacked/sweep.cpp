// The host side of sweep.cuh.
#include <algorithm>
#include <numeric>

#include "cuda/algorithms/stacked/stacked.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr int most_stacked_columns = 256;
// Those of a round are unrolled.
constexpr int most_stacked_products = 144;
// Besides its sums, a thread needs these registers to store a plane.
constexpr int storing_registers = 44;
constexpr int planes_per_moment = 4;

// The tile of a config is that of a warpgroup, and its columns are the output channels of a block.
class StackedSweep final : public Dense {
 public:
  StackedSweep(const Correlation& correlation, const GpuLimits& limits)
      : Dense(within_a_plane(correlation), limits),
        whole_(correlation),
        axis_(stacked_axis_of(correlation)) {}

  Naming naming() const override { return {"tile={}x{}x{}x{},channels={},teams={},columns={}"}; }

  std::vector<DenseParams> configs() const override {
    const int depth = 2 * chunk();
    std::vector<DenseParams> all;
    for (const int products : {1, 2, 3}) {
      const int width = 8 * products;
      for (Extents tile : {Extents{8, 1, 1, width}, {1, 1, 8, width}, {1, 1, 1, 8 * width}}) {
        // Rows of half a sector are slow to write.
        if (tile[axis_ + 1] > 1 ||
            (!whole_.out.has_contiguous_channels() && tile[3] * whole_.element_bytes() < 32))
          continue;
        tile[axis_ + 1] = whole_.epilogue_kind().has_moments != 0 ? planes_per_moment : 1;
        for (const int rounds : {1, 2, 4}) {
          for (const int most : {32, 64}) {
            const int channels = round_up(ceil_div(whole_.fan_in, rounds), depth);
            const int columns =
                round_up(ceil_div(whole_.fan_out, ceil_div(whole_.fan_out, most)), 8);
            for (const int warpgroups : {2, 3})
              all.push_back({tile, channels, warpgroups, columns});
          }
        }
      }
    }
    return all;
  }

 private:
  static int across_of(int images, int rows) {
    if (images > 1) return across_images;
    return rows > 1 ? across_rows : across_width;
  }

  StackedShape stacked_shape_of(const DenseShape& plane) const {
    return {plane, axis_, whole_.axes.at(axis_).taps,
            across_of(plane.out.images, plane.out.space[1]),
            ceil_div(whole_.fan_in, plane.in.channels)};
  }

  std::optional<DenseShape> plane_shape_of(const DenseParams& params) const {
    const Correlation& c = correlation();
    Extents tile = params.tile;
    tile.at(axis_ + 1) = 1;
    const auto [images, depth, rows, width] = tile;
    const int across = across_of(images, rows);
    const int product_width = across == across_width ? warpgroup_rows : 8;
    if (std::max(images, rows) > 8 || images * rows * product_width != warpgroup_rows ||
        std::min(images, rows) > 1 || depth > 1 || width % product_width != 0 ||
        params.warpgroups >= resident_warpgroups || params.channels % (2 * chunk()) != 0 ||
        params.columns % 8 != 0) {
      return std::nullopt;
    }
    DenseParams of_block = params;
    of_block.tile = tile;
    of_block.tile.at(across == across_images ? 0 : across + 1) *= params.warpgroups;
    std::optional<DenseShape> shape = begin_shape(of_block);
    const auto out = lay_out_tile(
        c.out, {tile, params.columns, std::gcd(c.fan_out, params.columns), width, true, chunk()});
    if (!shape || !out || !can_finish(c, *out, 1)) return std::nullopt;
    shape->out = *out;
    shape->columns = params.columns;
    shape->products = width / product_width;
    for (int axis = 0; axis < 3; ++axis) shape->axes[axis].tile = params.tile.at(axis + 1);
    return shape;
  }

  std::optional<DenseLayout> layout_of(const DenseParams& params) const override {
    std::optional<DenseShape> plane = plane_shape_of(params);
    if (!plane) return std::nullopt;
    const StackedShape shape = stacked_shape_of(*plane);
    if (shape.columns() > most_stacked_columns ||
        plane->steps() * plane->products > most_stacked_products ||
        plane->products * shape.columns() / 2 + storing_registers +
                (plane->epilogue_kind.finishes_tiles() ? 32 : 0) >
            plane->consumer_registers()) {
      return std::nullopt;
    }
    const int channel_tiles = ceil_div(whole_.fan_out, plane->columns);
    const auto block = fit_buffers(*plane, plane->in.size,
                                   plane->warpgroups * plane->out.size +
                                       shape.weights_and_terms_bytes() / whole_.element_bytes());
    const auto tiling = whole_.tiling(plane->axes, channel_tiles, plane->out.images);
    if (!block || !tiling) return std::nullopt;

    Index planes = ceil_div(whole_.out.image.batch, plane->in.images);
    for (int axis = 0; axis < 3; ++axis) {
      const bool is_shared = shape.across != across_images && shape.across == axis;
      planes *= ceil_div<Index>(tiling->space[axis].value, is_shared ? plane->warpgroups : 1);
    }
    const Index slots = Index{resident_blocks(*block, limits())} * limits().multiprocessors;
    const Index columns = ceil_div<Index>(tiling->space[2].value,
                                          shape.across == across_width ? plane->warpgroups : 1);
    const Index shares = count_shares(planes, std::max<Index>(slots / channel_tiles, 1), columns);
    const Index share = ceil_div(planes, shares) * plane->axes[axis_].tile;
    const double ranges =
        1 + double(share - plane->axes[axis_].tile) / whole_.out.image.space[axis_];
    const double weight_bytes = 16.0 * shape.weight_chunks();
    const CostEstimate estimate{
        double(shares * channel_tiles), *block,
        (double(share) + ranges * (shape.taps - 1) * 0.75) * plane_cost(shape) +
            Cost{300, 0, 0, weight_bytes * warp_size / block->threads, 4},
        packing_seconds(weight_bytes * channel_tiles, limits())};
    return {{*plane, *tiling, estimate}};
  }

  // Whole rows of tiles if that costs little, since those go through their planes together.
  Index count_shares(Index planes, Index most, Index columns) const {
    const Index least_share = ceil_div(planes, most);
    const Index rows = std::min(most, planes) / columns;
    const double worth = whole_.in.has_contiguous_channels() ? 1.02 : 1.25;
    if (rows > 0 && double(ceil_div(planes, rows * columns)) <= worth * double(least_share))
      return rows * columns;
    return ceil_div(planes, least_share);
  }

  Cost plane_cost(const StackedShape& shape) const {
    const Correlation& c = correlation();
    const DenseShape& plane = shape.plane;
    const int columns = shape.columns();
    const double instructions = ceil_div(columns, 128);
    const Cost product{4 * instructions, 4 * instructions + columns / 16.0, columns / 8.0};
    const double sums = plane.products * columns / 2.0;
    const Cost writing =
        plane.epilogue_kind.passes() * moving_cost(c.out, plane.out, warpgroup_threads, false);
    const Cost loading = moving_cost(c.in, plane.in, plane.producers() * warpgroup_threads, true);
    return mean_cost(plane, shape.rounds * (loading + Cost{40}),
                     shape.rounds * plane.steps() * plane.products * product + writing +
                         Cost{100 + sums + 3 * sums / shape.taps, sums / shape.taps / 2});
  }

  ExecutablePtr plan_layout(Gpu& gpu, const DenseLayout& layout) const override {
    const auto& [plane, tiling, estimate] = layout;
    const StackedShape shape = stacked_shape_of(plane);
    StackedFilter filter{{}, axis_, plane.columns, shape.rounds * plane.in.channels};
    for (int axis = 0; axis < 3; ++axis) filter.axes[axis].taps = whole_.axes.at(axis).taps;
    return plan_sweep(gpu, whole_, tiling,
                      with_moments_by_tile({"algorithms/stacked/sweep.cuh",
                                            instance_of("stacked", whole_.dtype, shape), estimate},
                                           tiling, warpgroup_threads / warp_size),
                      Packing{instance_of("stacked_filter", whole_.dtype, filter),
                              Index{4} * shape.weight_chunks() * tiling.channels.value, 4});
  }

  Correlation whole_;
  int axis_;
};

}  // namespace

FamilyOffer stacked_sweep(const Correlation& correlation, const GpuLimits& limits) {
  return std::make_unique<StackedSweep>(correlation, limits);
}

}  // namespace faltung::cuda
