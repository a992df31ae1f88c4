#include "cuda/algorithms/toeplitz/toeplitz.hpp"

#include <algorithm>

#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr int most_stride = 4;
constexpr int most_strip = 80;

FamilyOffer toeplitz_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer offered = offer_correlation(problem);
  const auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  if (std::string reason = tensor_core_refusal(*c, limits); !reason.empty()) return reason;
  if (c->fan_in * c->fan_out > 1) return "a group has more than one input or output channel";
  if (!c->math.allow_transforms) return "it multiplies by zeros, which needs allow_transforms";
  if (c->axes[2].taps < 3 || c->axes[2].stride > most_stride)
    return fmt::format("it takes rows of 3 taps or more, and strides up to {}", most_stride);
  if (std::ranges::any_of(c->axes, [](const Window& axis) { return axis.upsample > 1; }))
    return "it has no strided backward-data";
  if (c->is_gradient()) return toeplitz_gradient(problem, *c, limits);
  return toeplitz_sweep(*c, limits);
}

}  // namespace

void Toeplitz::for_each_tile(int strip_step,
                             const std::function<void(const ToeplitzTile&)>& add) const {
  const int width = c_.out.image.space[2];
  for (int strip = strip_step; strip <= std::min(most_strip, round_up(width, strip_step));
       strip += strip_step) {
    if (3 * strip < std::min(width, most_strip)) continue;
    for (int channels = 1; channels <= std::min(16, 2 * c_.groups - 1); channels *= 2) {
      for (const auto& [n, d, h, w] : tiles_for(c_, strip, 1536 / channels, 32768 / channels))
        add({{n, d, h, w}, channels, strip});
    }
  }
}

std::optional<ToeplitzShape> Toeplitz::begin_shape(const ToeplitzTile& tile, int strip_step,
                                                   int block, const ChunkCount& count_chunks,
                                                   int& run) const {
  const int planes = tile.extents[1];
  const int rows = tile.extents[2];
  const int columns = tile.extents[3];
  const int strip = tile.strip;
  if (strip % strip_step != 0 || strip > most_strip || columns % strip != 0 ||
      block > c_.axes[2].taps || !is_modest(c_, tile.extents)) {
    return std::nullopt;
  }
  const auto width = [&](int column_run) {
    return c_.window(2, columns, block, c_.in.has_contiguous_channels() ? 1 : column_run);
  };
  run = c_.in.column_run();
  if (run == 8 && count_chunks(width(4)) < std::min(count_chunks(width(8)), 6)) run = 4;
  ToeplitzShape shape{{c_.window(0, planes, 1), c_.window(1, rows, 1), width(run)}, {}, strip};
  shape.epilogue_kind = c_.epilogue_kind();
  return shape;
}

std::optional<Tiling> Toeplitz::lay_out(ToeplitzShape& shape, const ToeplitzTile& tile, int run,
                                        int reach) const {
  const auto& [depth, height, width] = shape.axes;
  const int images = tile.extents[0];
  const int channels = tile.channels;
  const int bank_step = 16 / c_.element_bytes();
  const Extents inputs{images, depth.all_inputs(), height.all_inputs(),
                       (width.tile - shape.strip) * width.stride + reach};
  const auto in = lay_out_tile(c_.in, {inputs, channels, channels, run, false, bank_step});
  const Extents outputs{images, depth.tile, height.tile, width.tile};
  const auto out = lay_out_tile(
      c_.out, {outputs, channels, channels, 8, false, c_.is_gradient() ? bank_step : 8});
  if (!in || !out) return std::nullopt;
  shape.stage = {*in, *out};
  return c_.tiling(shape.axes, ceil_div(c_.groups, channels), images);
}

double Toeplitz::conflicts_of(const ToeplitzShape& shape) const {
  const int chunks = shape.strip * shape.axes[2].stride * c_.element_bytes() / 16;
  const int rows = shape.axes[1].tile;
  if (rows >= 8 || shape.strip == shape.axes[2].tile) return shape.axes[1].stride % 2 == 0 ? 2 : 1;
  return std::max(1, run_dividing(chunks, 8) / rows);
}

std::unique_ptr<const Algorithm> make_toeplitz(Gpu& gpu) {
  return std::make_unique<RankedAlgorithm>(
      gpu, "toeplitz", toeplitz_for,
      BlockParts{.scale = true, .bias_gradient = true, .wide_bias = true});
}

}  // namespace faltung::cuda
