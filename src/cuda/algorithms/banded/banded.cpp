// The host side of sweep.cuh and gradient.cuh.
#include <algorithm>
#include <cstdlib>
#include <set>

#include "cuda/algorithms/banded/shape.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/tiling/staging.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// With fewer, the CUDA cores keep up with the memory.
constexpr int least_banded_taps = 9;
// The products of one row of inputs. Their sums and factors fill the registers.
constexpr int most_banded_products = 7;
constexpr int most_banded_channels = 48;
constexpr int other_banded_registers = 44;
// So many products in a row keep a gradient's bound.
constexpr int most_banded_rows = 1024;

struct BandedParams {
  int images;
  int rows;
  int width;
  int channels;
};

using BandedLayout = KernelLayout<BandedShape>;

// A gradient keeps one input's place for the bias.
int banded_steps_of(const Correlation& c) {
  const Window& width = c.axes[2];
  return ceil_div(width.position(strip_length - 1, width.taps - 1) + (c.is_gradient() ? 2 : 1), 16);
}

// Signals have no rows to go down, so their samples serve as those.
Correlation with_samples_as_rows(Correlation c) {
  const auto has_one_row = [](const Image& image) {
    return image.space[1] == 1 && std::abs(image.strides.outer) < most_position;
  };
  if (c.axes[1].taps > 1 || c.pads[1] != 0 || !has_one_row(c.in.image) || !has_one_row(c.out.image))
    return c;
  for (Image* image : {&c.in.image, &c.out.image}) {
    image->space[1] = std::exchange(image->batch, 1);
    image->strides.space[1] = std::exchange(image->strides.outer, 0);
  }
  return c;
}

class Banded final : public KernelFamilyOf<BandedParams, BandedLayout> {
 public:
  Banded(const Problem& problem, Correlation correlation, const GpuLimits& limits)
      : problem_(problem), c_(std::move(correlation)), limits_(limits) {}

  Naming naming() const override { return {"tile={}x{}x{},channels={}"}; }

  std::vector<BandedParams> configs() const override {
    const Image& out = c_.out.image;
    std::set<int> heights;
    for (int parts = 1; parts < 2 * out.space[1]; parts += 1 + parts / 4)
      heights.insert(std::min(ceil_div(out.space[1], parts), most_banded_rows));
    std::vector<BandedParams> all;
    for (const int most : {1, 2, 4, 5, 8, product_strips}) {
      const int all_strips = ceil_div(out.space[2], strip_length);
      const int strips = ceil_div(all_strips, ceil_div(all_strips, most));
      for (const int rows : heights) {
        for (const int channels : {16, 24, 32, 48})
          all.push_back({std::min(product_strips / strips, out.batch), rows, strips * strip_length,
                         channels});
      }
    }
    return all;
  }

 private:
  bool reaches(const Image& image, const BandedShape& shape) const {
    return (shape.images - 1) * std::abs(double(image.strides.outer)) +
               std::abs(double(image.strides.space[1])) +
               shape.input_strips() * strip_length * std::abs(double(image.strides.space[2])) <
           0x1p30;
  }

  std::optional<BandedLayout> layout_of(const BandedParams& params) const override {
    const auto [images, rows, width, channels] = params;
    if (width % strip_length != 0 || Index{images} * width > Index{product_strips} * strip_length ||
        channels % 8 != 0 || channels > most_banded_channels || rows > most_banded_rows) {
      return std::nullopt;
    }
    const EpilogueKind kind = c_.epilogue_kind();
    BandedShape shape{
        {c_.window(0, 1, 1), c_.window(1, rows, 1), c_.window(2, width, c_.axes[2].taps)},
        images,
        channels,
        banded_steps_of(c_),
        most_banded_stages,
        kind};
    const int height = c_.axes[1].taps;
    const int products = height * shape.steps;
    const int held = c_.is_gradient() ? 16 * products + 8 * height : 16 * height + 8 * products;
    if (held + other_banded_registers > shape.consumer_registers()) return std::nullopt;
    // The warpgroups' register budgets rely on this number of blocks.
    const int blocks = shape.warpgroups() == 1 ? 2 : 1;
    const auto block_of = [&] {
      return Block{shape.threads(), shape.mean_registers(), shape.shared_bytes()};
    };
    while (shape.stages > 2 && resident_blocks(block_of(), limits_) < blocks) --shape.stages;
    const Block block = block_of();
    const int channel_tiles = ceil_div(c_.groups, channels);
    const auto tiling = c_.tiling(shape.axes, channel_tiles, images);
    // A mover keeps an offset for each of a thread's chunks.
    if (!tiling || resident_blocks(block, limits_) < blocks || images * shape.input_strips() > 32 ||
        !reaches(c_.in.image, shape) || !reaches(c_.out.image, shape)) {
      return std::nullopt;
    }

    // A warp's chunks of a row, of which a short stretch costs the cache as much as a whole line.
    const double inputs = images * shape.input_strips() / 8.0;
    const double outputs =
        images * shape.strips() / 8.0 * (c_.is_gradient() ? 1 : 1 + kind.has_beta);
    const Cost chunk{7, 4 + 256.0 / channels, 0, channels % 16 == 0 ? 512.0 : 900.0};
    const Cost of_warp = (inputs + outputs) * chunk + Cost{60.0 + 24 * shape.steps + 4 * products,
                                                           16.0 + 32 * shape.steps,
                                                           8 * products * cycles_per_chunk, 0, 0.1};
    const Cost row = double(shape.warps()) * warp_size / shape.threads() * of_warp;
    const double halo = (height - 1) * (rows < c_.out.image.space[1] ? 0.9 : 0.5);
    CostEstimate estimate{double(tiling->count), block,
                          (rows + halo) * row + Cost{600, 200, 0, 0, 2}};
    if (c_.is_gradient()) {
      estimate.blocks *= channel_tiles;
      estimate.splits = int(tiling->count);
      if (estimate.splits > 1)
        estimate.other_seconds = packing_seconds(estimate.splits * partial_bytes_of(c_), limits_);
    }
    return {{shape, *tiling, estimate}};
  }

  ExecutablePtr plan_layout(Gpu& gpu, const BandedLayout& layout) const override {
    const auto& [shape, tiling, estimate] = layout;
    if (!c_.is_gradient()) {
      return plan_sweep(
          gpu, c_, tiling,
          {"algorithms/banded/sweep.cuh", instance_of("banded", c_.dtype, shape), estimate});
    }
    return plan_gradient(gpu, problem_, gradient_arguments(c_, tiling, estimate),
                         {"algorithms/banded/gradient.cuh",
                          instance_of("banded_gradient", c_.dtype, shape), estimate});
  }

  const Problem& problem_;
  Correlation c_;
  GpuLimits limits_;
};

FamilyOffer banded_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer offered = offer_correlation(problem);
  const auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  if (std::string reason = tensor_core_refusal(*c, limits); !reason.empty()) return reason;
  if (limits.architecture != 90) return "it needs the barriers and register budgets of sm_90";
  if (c->fan_in * c->fan_out > 1) return "a group has more than one input or output channel";
  if (!c->math.allow_transforms) return "it multiplies by zeros, which needs allow_transforms";
  if (c->in.channel_run() < 8 || c->out.channel_run() < 8)
    return "it takes bf16 or f16, with channels last in aligned runs of eight";
  const auto skips = [](const Window& window) { return window.stride * window.upsample > 1; };
  const auto& [depth, height, width] = c->axes;
  if (std::ranges::any_of(c->axes, skips) || depth.taps > 1 ||
      (height.taps > 1 && height.dilation > 1))
    return "it needs stride 1, no taps along the depth, and no dilation along the height";
  if (c->taps() < least_banded_taps ||
      Index{height.taps} * banded_steps_of(*c) > most_banded_products)
    return "it takes filters from 9 taps on, up to 7x8 or a single row of 100";
  return std::make_unique<Banded>(problem, with_samples_as_rows(*c), limits);
}

}  // namespace

std::unique_ptr<const Algorithm> make_banded(Gpu& gpu) {
  return std::make_unique<RankedAlgorithm>(
      gpu, "banded", banded_for,
      BlockParts{.scale = true, .bias_gradient = true, .wide_bias = true});
}

}  // namespace faltung::cuda
