// The host side of gradient.cuh.
#include <algorithm>
#include <numeric>

#include "cuda/algorithms/dense/dense.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr int most_gradient_pixels = 512;
constexpr int most_gradient_columns = 256;
constexpr int least_copied_run = 4;
// Besides its sums and operands, a thread needs these registers.
constexpr int other_registers = 26;

class DenseGradient final : public Dense {
 public:
  DenseGradient(const Problem& problem, const Correlation& correlation, const GpuLimits& limits)
      : Dense(correlation, limits), problem_(problem) {}

  Naming naming() const override { return {"tile={}x{}x{}x{},channels={},teams={},columns={}"}; }

  std::vector<DenseParams> configs() const override {
    const Correlation& c = correlation();
    const auto even_slices = [](int channels, std::initializer_list<int> most) {
      std::vector<int> slices;
      for (const int slice : most)
        slices.push_back(round_up(ceil_div(channels, ceil_div(channels, slice)), 8));
      slices.erase(std::ranges::unique(slices).begin(), slices.end());
      return slices;
    };
    const std::vector<Extents> tiles = tiles_up_to(most_gradient_pixels / 2);
    std::vector<DenseParams> all;
    for (const int channels : even_slices(c.fan_in, {8, 16, 32, 64, 128, 256})) {
      for (const int columns : even_slices(c.fan_out, {64, 128, 256})) {
        for (int warpgroups = 1; warpgroups < resident_warpgroups; ++warpgroups) {
          if (products_for(channels, warpgroups, columns) == 0) continue;
          for (const auto& [n, d, h, w] : tiles)
            all.push_back({{n, d, h, w}, channels, warpgroups, columns});
        }
      }
    }
    return all;
  }

 private:
  // 0 if they do not fit the registers.
  int products_for(int channels, int warpgroups, int columns) const {
    // The operand of one loads while another runs.
    const int products =
        std::max(2, ceil_div(channels * correlation().taps(), warpgroups * warpgroup_rows));
    DenseShape shape;
    shape.warpgroups = warpgroups;
    return products * (columns / 2 + 4) + other_registers <= shape.consumer_registers() ? products
                                                                                        : 0;
  }

  std::optional<DenseLayout> layout_of(const DenseParams& params) const override {
    const Correlation& c = correlation();
    std::optional<DenseShape> begun = begin_shape(params);
    if (!begun || params.columns % 8 != 0 || params.columns > most_gradient_columns)
      return std::nullopt;
    DenseShape& shape = *begun;
    shape.columns = params.columns;
    shape.products = products_for(shape.in.channels, shape.warpgroups, shape.columns);
    if (shape.products == 0 || !lay_out_outputs(shape)) return std::nullopt;
    const int depth = 2 * chunk();
    const int slices =
        c.groups * ceil_div(c.fan_in, shape.in.channels) * ceil_div(c.fan_out, shape.columns);
    const auto block = fit_buffers(shape, shape.in.size + shape.out.size,
                                   shape.table_size() * 4 / c.element_bytes(),
                                   shape.sum_piece() * shape.sum_pitch() * 4);
    const auto tiling = c.tiling(shape.axes, slices, shape.in.images);
    if (!block || !tiling) return std::nullopt;

    const int threads = shape.producers() * warpgroup_threads;
    Cost loading = moving_cost(c.in, shape.in, threads, true) +
                   moving_cost(c.out, shape.out, threads, true) + Cost{100};
    if (shape.out.copies_directly(c.element_bytes())) loading.trips -= 1;
    const bool is_wide = c.element_bytes() == 4;
    const Cost step =
        shape.products * (product_cost(shape.columns) + Cost{is_wide ? 6.0 : 2.0, 5}) +
        Cost{is_wide ? 10.0 : 6.0};
    const double sums = shape.products * shape.columns / 2.0;
    const LongSum sum{slices,
                      *block,
                      tiling->count,
                      mean_cost(shape, loading, ceil_div(shape.pixels(), depth) * step),
                      {200 + 6 * sums, 3 * sums, 0, 128 * sums, 2},
                      partial_bytes_of(c),
                      always_has_partials()};
    return {{shape, *tiling, split(sum, limits())}};
  }

  // The kernel itself does not read dw.
  bool always_has_partials() const { return correlation().epilogue.beta != 0; }

  // The pixels of dy follow each other without gaps, up to a whole number of products.
  bool lay_out_outputs(DenseShape& shape) const {
    const Correlation& c = correlation();
    const Extents tile{shape.in.images, shape.axes[0].tile, shape.axes[1].tile, shape.axes[2].tile};
    // The tensor cores read two-byte types either way round, so long runs need no transposing.
    const bool holds_pixels =
        c.element_bytes() == 2 && (c.out.has_contiguous_channels() ||
                                   column_run_of(c.out, false, tile[3]) < least_copied_run);
    const auto out = lay_out_tile(
        c.out, {tile, shape.columns, std::gcd(c.fan_out, shape.columns), tile[3], holds_pixels, 1});
    if (!out) return false;
    SharedTile& smem = shape.out = *out;
    smem.channel_pitch = holds_pixels ? 1 : chunk();
    smem.image_pitch = holds_pixels ? chunk() : 1;
    for (int axis = 2; axis >= 0; --axis) {
      smem.pitches[axis] = smem.image_pitch;
      smem.image_pitch *= tile[axis + 1];
    }
    const int pixels = round_up(shape.pixels(), 2 * chunk());
    if (holds_pixels) {
      cut_into_chunks(smem, pixels, shape.columns / chunk());
    } else {
      cut_into_chunks(smem, shape.columns, pixels / chunk());
    }
    fit_units(smem, shape, c.out, c.fan_out);
    return pixels <= most_gradient_pixels;
  }

  ExecutablePtr plan_layout(Gpu& gpu, const DenseLayout& layout) const override {
    const auto& [shape, tiling, estimate] = layout;
    return plan_gradient(gpu, problem_, gradient_arguments(correlation(), tiling, estimate),
                         {"algorithms/dense/gradient.cuh",
                          instance_of("dense_gradient", correlation().dtype, shape), estimate},
                         {PartialOrder::any, false, always_has_partials()});
  }

  const Problem& problem_;
};

}  // namespace

FamilyOffer dense_gradient(const Problem& problem, const Correlation& correlation,
                           const GpuLimits& limits) {
  return std::make_unique<DenseGradient>(problem, correlation, limits);
}

}  // namespace faltung::cuda
