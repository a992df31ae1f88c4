// The host side of gradient.cuh.
#include <algorithm>
#include <numeric>

#include "cuda/algorithms/stacked/stacked.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// Of one instruction.
constexpr int most_stacked_gradient_columns = 128;
// Besides its sums and operands, a thread needs these registers.
constexpr int summing_registers = 26;

// The tiles count the planes of x.
Correlation over_input_planes(const Correlation& whole) {
  Correlation c = within_a_plane(whole);
  c.out.image.space[0] = c.in.image.space[0];
  return c;
}

class StackedGradient final : public Dense {
 public:
  StackedGradient(const Problem& problem, const Correlation& correlation, const GpuLimits& limits)
      : Dense(over_input_planes(correlation), limits), problem_(problem), whole_(correlation) {}

  Naming naming() const override { return {"tile={}x{}x{}x{},channels={},teams={},columns={}"}; }

  std::vector<DenseParams> configs() const override {
    const auto slice = [](int channels, int most) {
      return round_up(ceil_div(channels, ceil_div(channels, most)), 8);
    };
    const int columns = slice(whole_.fan_out, std::max(8, 96 / whole_.axes[0].taps / 8 * 8));
    std::vector<DenseParams> all;
    for (const Extents tile : {Extents{1, 2, 8, 16},
                               {1, 4, 8, 16},
                               {1, 2, 16, 8},
                               {1, 4, 8, 8},
                               {1, 2, 4, 32},
                               {1, 4, 4, 32}}) {
      for (const int most : {16, 32}) {
        for (const int warpgroups : {2, 3})
          all.push_back({tile, slice(whole_.fan_in, most), warpgroups, columns});
      }
    }
    return all;
  }

 private:
  std::optional<DenseLayout> layout_of(const DenseParams& params) const override {
    const Correlation& c = correlation();
    const auto [images, depth, rows, width] = params.tile;
    const int taps = whole_.axes[0].taps;
    if (images > 1 || (width != 8 && width % 16 != 0) || Index{rows} * width % 32 != 0 ||
        params.columns % 8 != 0 || params.columns * taps > most_stacked_gradient_columns) {
      return std::nullopt;
    }
    std::optional<DenseShape> begun = begin_shape(params);
    if (!begun) return std::nullopt;
    StackedShape shape{*begun, 0, taps};
    DenseShape& plane = shape.plane;
    plane.columns = params.columns;
    plane.axes[0].overhangs = 0;
    const int all_products = ceil_div(shape.gradient_eights(), 8);
    plane.products = ceil_div(all_products, plane.warpgroups);
    if (shape.last_gradient_products() < 1 || !lay_out_outputs(shape) ||
        plane.products * (shape.columns() / 2 + 4) + summing_registers >
            plane.consumer_registers()) {
      return std::nullopt;
    }
    const int slices = ceil_div(c.fan_in, plane.in.channels) * ceil_div(c.fan_out, plane.columns);
    const auto block =
        fit_buffers(plane, plane.in.size + plane.out.size, plane.threads() / warp_size * 8);
    auto tiling = c.tiling(plane.axes, slices, 1);
    if (!block || !tiling) return std::nullopt;
    tiling->pad[0] = whole_.pads[0];

    const int threads = plane.producers() * warpgroup_threads;
    Cost loading = moving_cost(c.in, plane.in, threads, true) +
                   moving_cost(c.out, plane.out, threads, true) + Cost{100};
    if (plane.out.copies_directly(c.element_bytes())) loading.trips -= 1;
    const double products = double(all_products) / plane.warpgroups;
    const Cost step = products * (product_cost(shape.columns()) + Cost{3, 4}) + Cost{8};
    const double sums = products * shape.columns() / 2;
    const LongSum sum{slices,
                      *block,
                      tiling->count,
                      mean_cost(plane, loading, depth * (rows * width / 16.0 * step + Cost{60})),
                      {200 + 6 * sums, 4 * sums, 0, 128 * sums, 2},
                      partial_bytes_of(whole_),
                      true};
    return {{plane, *tiling, split(sum, limits())}};
  }

  // The chunks of channels go on from each plane of dy into the next.
  bool lay_out_outputs(StackedShape& shape) const {
    const Correlation& c = correlation();
    DenseShape& plane = shape.plane;
    const Extents tile{1, plane.axes[0].tile + shape.taps - 1, plane.axes[1].tile,
                       plane.axes[2].tile};
    const auto out = lay_out_tile(
        c.out, {tile, plane.columns, std::gcd(c.fan_out, plane.columns), tile[3], true, 1});
    if (!out) return false;
    SharedTile& smem = plane.out = *out;
    const int chunks = plane.columns / chunk();
    cut_into_chunks(smem, tile[2] * tile[3], chunks);
    smem.pitches[2] = chunk();
    smem.pitches[1] = tile[3] * chunk();
    smem.pitches[0] = chunks * smem.chunk_pitch;
    smem.size = round_up(tile[1] * smem.pitches[0], 64);
    fit_units(smem, plane, c.out, c.fan_out);
    return true;
  }

  ExecutablePtr plan_layout(Gpu& gpu, const DenseLayout& layout) const override {
    const auto& [plane, tiling, estimate] = layout;
    const StackedShape shape{plane, 0, whole_.axes[0].taps};
    return plan_gradient(gpu, problem_, gradient_arguments(whole_, tiling, estimate),
                         {"algorithms/stacked/gradient.cuh",
                          instance_of("stacked_gradient", whole_.dtype, shape), estimate},
                         {PartialOrder::channels_last, false, true});
  }

  const Problem& problem_;
  Correlation whole_;
};

}  // namespace

FamilyOffer stacked_gradient(const Problem& problem, const Correlation& correlation,
                             const GpuLimits& limits) {
  if (stacked_axis_of(correlation) != 0 || correlation.element_bytes() != 2 ||
      !correlation.has_zero_padding())
    return "its gradient takes bf16 and f16, with taps along the depth and zeros for padding";
  return std::make_unique<StackedGradient>(problem, correlation, limits);
}

}  // namespace faltung::cuda
