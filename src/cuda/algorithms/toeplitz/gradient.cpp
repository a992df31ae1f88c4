// The host side of gradient.cuh.
#include <algorithm>

#include "cuda/algorithms/toeplitz/toeplitz.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// Each takes four registers for each row of the filter.
constexpr int most_gradient_chunks = 24;

struct ToeplitzGradientParams {
  ToeplitzTile tile;
  /// The part of the filter that a warp sums.
  int rows;
  int taps;
  /// The sets of warps that take different strips.
  int k_slices;
  int is_overlapped;
};

class ToeplitzGradient final : public KernelFamilyOf<ToeplitzGradientParams, ToeplitzLayout>,
                               Toeplitz {
 public:
  ToeplitzGradient(const Problem& problem, const Correlation& correlation, const GpuLimits& limits)
      : Toeplitz(correlation, limits), problem_(problem) {}

  Naming naming() const override {
    return {"tile={}x{}x{}x{},channels={},strip={},taps={}x{},crews={}", ",overlapped"};
  }

  std::vector<ToeplitzGradientParams> configs() const override {
    const Window& width = correlation().axes[2];
    const int filter_rows = correlation().taps() / width.taps;
    std::vector<std::pair<int, int>> blocks;
    for (const int chunks : {most_gradient_chunks, most_gradient_chunks / 2}) {
      const int most_taps = (8 * chunks - 15 * width.stride - 8) / width.dilation / 8 * 8;
      const int parts = ceil_div(width.taps, std::max(most_taps, 8));
      const int taps = parts == 1 ? width.taps : round_up(ceil_div(width.taps, parts), 8);
      const int per_row = ceil_div(width.position(15, taps - 1) + 4, 8);
      blocks.emplace_back(
          ceil_div(filter_rows, ceil_div(filter_rows, std::max(chunks / per_row, 1))), taps);
    }
    std::vector<ToeplitzGradientParams> all;
    for_each_tile(16, [&](const ToeplitzTile& tile) {
      for (const auto& [rows, taps] : blocks) {
        for (const int k_slices : {1, 2, 4}) {
          for (const int overlaps : {0, 1}) all.push_back({tile, rows, taps, k_slices, overlaps});
        }
      }
    });
    return all;
  }

 private:
  std::optional<ToeplitzLayout> layout_of(const ToeplitzGradientParams& params) const override {
    const Correlation& c = correlation();
    const int taps = params.taps;
    const int k_slices = params.k_slices;
    const auto count_chunks = [&](const Window& width) {
      return ceil_div(width.position(15, taps - 1) + 1, 8);
    };
    int run = 1;
    auto shape = begin_shape(params.tile, 16, taps, count_chunks, run);
    if (!shape) return std::nullopt;
    const Window& width = shape->axes[2];
    shape->chunks = count_chunks(width);
    shape->rows = params.rows;
    if (double(shape->rows) * shape->chunks > most_gradient_chunks + 4 ||
        (taps < width.taps && taps * width.dilation % 8 != 0) ||
        double(params.tile.channels) * shape->row_blocks() * shape->tap_blocks() * k_slices >
            most_warps) {
      return std::nullopt;
    }
    const auto tiling = lay_out(*shape, params.tile, run,
                                (shape->strip - 16) * width.stride + 8 * shape->chunks +
                                    (shape->tap_blocks() - 1) * taps * width.dilation);
    const int depth = 32 / c.element_bytes();
    if (!tiling || shape->strips() % depth != 0) return std::nullopt;
    Stage& stage = shape->stage;
    stage.warps = shape->jobs() * k_slices;
    stage.buffers = 1 + params.is_overlapped;
    const bool is_direct = stage.in.copies_directly(c.element_bytes());
    if (stage.buffers == 2 && !is_direct) return std::nullopt;

    const int sums = 4 * shape->rows * shape->chunks;
    const Block block{
        stage.threads(), sums + std::max(32 + shape->strip / 4, is_direct ? 48 : 64),
        std::max(stage.size() * c.element_bytes(), stage.warps * 32 * shape->diagonal_pitch())};
    if (resident_blocks(block, limits()) == 0) return std::nullopt;
    const int steps = ceil_div(shape->strips() / depth, k_slices);
    return {{*shape, *tiling,
             split({tiling->channels.value,
                    block,
                    tiling->count,
                    staging_cost(c, stage) + steps * step_cost(*shape),
                    {150.0 + 2 * sums + 50 * shape->rows * ceil_div(taps, warp_size), 1.0 * sums, 0,
                     0, 1},
                    partial_bytes_of(c) * k_slices,
                    k_slices > 1},
                   limits())}};
  }

  Cost step_cost(const ToeplitzShape& shape) const {
    const int tiles = shape.strip / 16;
    const double loaded =
        2 * tiles + shape.rows * round_up((tiles - 1) * 2 * shape.axes[2].stride + shape.chunks, 2);
    const double products = tiles * shape.rows * shape.chunks;
    const bool is_wide = correlation().element_bytes() == 4;
    return {30 + loaded * (is_wide ? 2 : 0.5) + products, 2 * loaded * conflicts_of(shape),
            2 * products * cycles_per_chunk};
  }

  ExecutablePtr plan_layout(Gpu& gpu, const ToeplitzLayout& layout) const override {
    const auto& [shape, tiling, estimate] = layout;
    GradientArguments arguments = gradient_arguments(correlation(), tiling, estimate);
    arguments.partials.count *= shape.stage.warps / shape.jobs();
    return plan_gradient(gpu, problem_, arguments,
                         {"algorithms/toeplitz/gradient.cuh",
                          instance_of("toeplitz_gradient", correlation().dtype, shape), estimate});
  }

  const Problem& problem_;
};

}  // namespace

FamilyOffer toeplitz_gradient(const Problem& problem, const Correlation& correlation,
                              const GpuLimits& limits) {
  return std::make_unique<ToeplitzGradient>(problem, correlation, limits);
}

}  // namespace faltung::cuda
