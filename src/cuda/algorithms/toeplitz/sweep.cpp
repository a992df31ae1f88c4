// The host side of sweep.cuh.
#include <algorithm>
#include <cmath>

#include "cuda/algorithms/toeplitz/toeplitz.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr int most_chunks_per_step = 12;

struct ToeplitzSweepParams {
  ToeplitzTile tile;
  int warps;
};

class ToeplitzSweep final : public KernelFamilyOf<ToeplitzSweepParams, ToeplitzLayout>, Toeplitz {
 public:
  using Toeplitz::Toeplitz;

  Naming naming() const override { return {"tile={}x{}x{}x{},channels={},strip={},warps={}"}; }

  std::vector<ToeplitzSweepParams> configs() const override {
    std::vector<ToeplitzSweepParams> all;
    for_each_tile(8, [&](const ToeplitzTile& tile) {
      for (const int warps : {4, 8}) all.push_back({tile, warps});
    });
    return all;
  }

 private:
  std::optional<ToeplitzLayout> layout_of(const ToeplitzSweepParams& params) const override {
    const Correlation& c = correlation();
    const int depth = 16 / c.element_bytes();
    const auto count_chunks = [&](const Window& width) {
      return ceil_div(width.position(7, width.taps - 1) + 1, depth);
    };
    int run = 1;
    auto shape = begin_shape(params.tile, 8, 1, count_chunks, run);
    if (!shape || params.warps > most_warps) return std::nullopt;
    const int chunks = count_chunks(shape->axes[2]);
    shape->steps = ceil_div(chunks, most_chunks_per_step);
    shape->chunks = shape->steps == 1 ? chunks : round_up(ceil_div(chunks, shape->steps), 2);
    const auto tiling =
        lay_out(*shape, params.tile, run,
                (shape->strip - 8) * shape->axes[2].stride + shape->steps * shape->chunks * depth);
    if (!tiling) return std::nullopt;
    shape->stage.warps = params.warps;

    const double words =
        double(params.tile.channels) * shape->filter_rows() * shape->row_words(c.element_bytes());
    if (words > limits().shared_bytes_per_block) return std::nullopt;
    const Block block{shape->stage.threads(), 48 + shape->strip / 2 + 2 * shape->chunks,
                      shape->stage.size() * c.element_bytes() + 4 * int(words)};
    if (resident_blocks(block, limits()) == 0) return std::nullopt;
    const Cost spreading = std::ceil(words / block.threads) * Cost{30, 4, 0, 0, 0.1};
    const int items = ceil_div(params.tile.channels * ceil_div(shape->strips(), 16), params.warps);
    return {{*shape,
             *tiling,
             {double(tiling->count), block,
              staging_cost(c, shape->stage) + spreading + items * item_cost(*shape)}}};
  }

  Cost item_cost(const ToeplitzShape& shape) const {
    const int tiles = shape.strip / 8;
    const double loaded =
        (tiles - 1) * shape.axes[2].stride * correlation().element_bytes() / 2.0 + shape.chunks;
    const double products = tiles * shape.chunks;
    const Cost step{3 + loaded / 2 + shape.chunks + products * 0.7,
                    2 * loaded * conflicts_of(shape) + shape.chunks, products * cycles_per_chunk};
    return double(shape.filter_rows()) * shape.steps * step + Cost{70.0 + 12 * tiles, 2.0 * tiles};
  }

  ExecutablePtr plan_layout(Gpu& gpu, const ToeplitzLayout& layout) const override {
    return plan_sweep(
        gpu, correlation(), layout.tiling,
        {"algorithms/toeplitz/sweep.cuh",
         instance_of("toeplitz", correlation().dtype, layout.shape), layout.estimate});
  }
};

}  // namespace

FamilyOffer toeplitz_sweep(const Correlation& correlation, const GpuLimits& limits) {
  return std::make_unique<ToeplitzSweep>(correlation, limits);
}

}  // namespace faltung::cuda
