// The host side of sweep.cuh and gradient.cuh.
#include <algorithm>

#include "cuda/algorithms/depthwise/estimate.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr int most_block_span = 64;
constexpr int most_tile = 64;
constexpr int widest_group = 48;
// A thread that gathers its weights holds them all in registers.
constexpr int most_gathered_weights = 72;

// The distance from each tap to the next, if there is one.
std::optional<Index> tap_step_of(const Correlation& c) {
  std::optional<Index> step;
  Index taps = 1;
  for (int axis = 2; axis >= 0; taps *= c.axes[axis--].taps) {
    if (c.axes[axis].taps == 1) continue;
    const Index stride = c.filter.strides.space[axis];
    if (!step) step = stride;
    if (stride != *step * taps || std::abs(stride) >= most_position / c.axes[axis].taps)
      return std::nullopt;
  }
  return step.value_or(1);
}

// Blocks divide the filter exactly: taps added as zeros would turn an infinite input into NaN.
bool can_tile(const Window& axis, int tile, int block) {
  const bool keeps_phase = tile % axis.upsample == 0 &&
                           (block == axis.taps || block * axis.dilation % axis.upsample == 0);
  return axis.taps % block == 0 && tile <= most_tile &&
         (block - 1) * axis.dilation < most_block_span && (keeps_phase || tile * block == 1) &&
         (tile - 1) * axis.stride < 4 * most_tile;
}

// Fewer taps than `least_split` stay in one block, if they can.
std::vector<std::pair<int, int>> tiles_and_blocks(const Window& axis, int size, int least_split,
                                                  std::initializer_list<int> tiles) {
  const int most_blocks = axis.taps < least_split ? 1 : 3;
  std::vector<std::pair<int, int>> choices;
  for (const int tile : tiles) {
    int found = 0;
    for (int block = std::min(axis.taps, most_block_span); block > 0 && found < most_blocks;
         --block) {
      if (tile >= 2 * size + 2 || !can_tile(axis, tile, block)) continue;
      choices.emplace_back(tile, block);
      ++found;
    }
  }
  if (choices.empty()) choices.emplace_back(1, 1);
  return choices;
}

struct DepthwiseParams {
  /// Of a thread's tile.
  int channels;
  int rows;
  int columns;
  /// The block of taps that it takes at a time.
  int tap_rows;
  int tap_columns;
  int is_in_place;
};

class Depthwise final : public KernelFamilyOf<DepthwiseParams, KernelLayout<DepthwiseShape>> {
 public:
  Depthwise(const Problem& problem, Correlation correlation, bool is_planar,
            const GpuLimits& limits)
      : problem_(problem), c_(std::move(correlation)), is_planar_(is_planar), limits_(limits) {
    // The stride of a lone column is arbitrary, and the kernel takes it for 1.
    if (is_planar) c_.in.image.strides.space[2] = c_.out.image.strides.space[2] = 1;
  }

  Naming naming() const override { return {"channels={},tile={}x{},taps={}x{}", ",in_place"}; }

  std::vector<DepthwiseParams> configs() const override {
    const int* sizes = c_.out.image.space;
    const auto heights =
        tiles_and_blocks(c_.axes[1], sizes[1], c_.is_gradient() ? 3 : 7, {1, 2, 3, 4, 7, 8, 14});
    const auto widths = tiles_and_blocks(c_.axes[2], sizes[2], 8, {1, 2, 3, 4, 7, 8, 14, 16, 32});
    std::vector<DepthwiseParams> all;
    for (int channels = widest_vector(); channels >= 1; channels /= 2) {
      for (const auto& [rows, tap_rows] : heights) {
        for (const auto& [columns, tap_columns] : widths) {
          DepthwiseParams params{channels, rows, columns, tap_rows, tap_columns, 1};
          all.push_back(params);
          // Packing a small filter would gain too little to be worth a place in the race.
          if (c_.taps() <= 9 && layout_of(params)) continue;
          params.is_in_place = 0;
          all.push_back(params);
        }
      }
    }
    return all;
  }

  std::vector<DepthwiseParams> configs_without_workspace() const override {
    std::vector<DepthwiseParams> all =
        c_.is_gradient() ? std::vector<DepthwiseParams>() : configs();
    std::erase_if(all, [](const DepthwiseParams& params) { return params.is_in_place == 0; });
    return all;
  }

 private:
  int widest_vector() const {
    if (is_planar_) return 1;
    int channels = c_.out.channel_run();
    if (c_.fan_in * c_.fan_out == 1) return std::min(channels, c_.in.channel_run());
    while (channels % c_.fan_out != 0 && c_.fan_out % channels != 0) channels /= 2;
    return channels;
  }

  bool leaves_moments() const { return c_.epilogue_kind().has_moments != 0; }

  int lanes_of(const DepthwiseShape& shape) const {
    return is_planar_ || (!c_.is_gradient() && !leaves_moments())
               ? 1
               : count_lanes(c_.out.image.channels / shape.out.channels, depthwise_threads);
  }

  // In place saves a launch, which is most of a small layer's time.
  bool can_read_in_place(const DepthwiseShape& shape) const {
    const int channels = shape.out.channels;
    if (!tap_step_ || c_.is_gradient()) return false;
    if (channels == 1) return true;
    const int taps = c_.taps();
    return c_.fan_in * c_.fan_out == 1 && shape.blocks() == 1 &&
           taps * channels <= most_gathered_weights && std::abs(*tap_step_) == 1 &&
           c_.filter.group_stride == taps && c_.filter.origin == (*tap_step_ < 0 ? taps - 1 : 0) &&
           problem_.w().alignment % (channels * c_.element_bytes()) == 0;
  }

  // Every tile and every block must start on a run.
  int input_run(int tile, int block) const {
    const Window& width = c_.axes[2];
    if (tile % width.upsample != 0) return 1;
    const int run = run_dividing(tile * width.stride / width.upsample, c_.in.column_run());
    return block == width.taps ? run : run_dividing(block * width.dilation / width.upsample, run);
  }

  std::optional<KernelLayout<DepthwiseShape>> layout_of(
      const DepthwiseParams& params) const override {
    const int channels = params.channels;
    const int columns = params.columns;
    if (widest_vector() % channels != 0 || !can_tile(c_.axes[1], params.rows, params.tap_rows) ||
        !can_tile(c_.axes[2], columns, params.tap_columns)) {
      return std::nullopt;
    }
    const int in_run = is_planar_ ? input_run(columns, params.tap_columns) : 0;
    DepthwiseShape shape{
        {c_.axes[0], c_.window(1, params.rows, params.tap_rows),
         c_.window(2, columns, params.tap_columns, std::max(in_run, 1))},
        {channels, in_run, int(c_.in.image.strides.space[2]), c_.fan_in, c_.fan_out},
        {channels, is_planar_ ? run_dividing(columns, c_.out.column_run()) : 0,
         int(c_.out.image.strides.space[2])},
        params.is_in_place,
        params.is_in_place != 0 ? static_cast<int>(tap_step_.value_or(0)) : 0,
        c_.epilogue_kind(),
        0,
        c_.block.prologue_kind};
    if (shape.is_in_place != 0 && !can_read_in_place(shape)) return std::nullopt;
    if (c_.needs_short_chains() && !c_.is_gradient() && c_.fan_in * c_.taps() > most_chain)
      shape.blocks_per_chain = std::max(1, most_chain / 2 / (params.tap_rows * params.tap_columns));
    const int lanes = lanes_of(shape);
    const auto tiling = c_.tiling(shape.axes, ceil_div(c_.out.image.channels / channels, lanes));
    if (!tiling) return std::nullopt;
    const auto estimate = depthwise_estimate(c_, shape, *tiling, lanes, limits_);
    if (!estimate) return std::nullopt;
    return {{shape, *tiling, *estimate}};
  }

  ExecutablePtr plan_layout(Gpu& gpu, const KernelLayout<DepthwiseShape>& layout) const override {
    const auto& [shape, tiling, estimate] = layout;
    if (c_.is_gradient()) {
      GradientArguments arguments = gradient_arguments(c_, tiling, estimate);
      arguments.lanes = divisor_of(lanes_of(shape));
      arguments.jobs = divisor_of(Index{shape.blocks()} * c_.fan_in);
      return plan_gradient(gpu, problem_, arguments,
                           {"algorithms/depthwise/gradient.cuh",
                            instance_of("depthwise_gradient", c_.dtype, shape), estimate});
    }
    std::optional<Packing> packing;
    if (shape.is_in_place == 0) {
      // Without what packing ignores, configs share one kernel for it.
      DepthwiseShape plain{{}, {1, 0, 1, c_.fan_in, c_.fan_out}, {shape.out.channels}, 0, 0, {}};
      for (int axis = 0; axis < 3; ++axis) plain.axes[axis].taps = c_.axes[axis].taps;
      packing = {instance_of("depthwise_filter", c_.dtype, plain), packed_words(c_, shape),
                 std::max(c_.element_bytes(), 4)};
    }
    Launch launch{"algorithms/depthwise/sweep.cuh", instance_of("depthwise", c_.dtype, shape),
                  estimate};
    if (leaves_moments()) {
      launch.walk = summing_walk(c_, tiling, lanes_of(shape), limits_);
      launch.moment_images = tiling.count / tiling.channels.value / launch.walk.tiles;
      launch.moment_slots = launch.walk.slices.value;
    }
    return plan_sweep(gpu, c_, tiling, launch, packing);
  }

  const Problem& problem_;
  Correlation c_;
  bool is_planar_;
  GpuLimits limits_;
  std::optional<Index> tap_step_ = tap_step_of(c_);
};

FamilyOffer depthwise_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer offered = offer_correlation(problem);
  const auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  // Packing pads the channels.
  if ((c->groups + 256.0) * c->fan_in * c->fan_out * c->taps() >= double(most_position))
    return "the filter is too large for 32-bit positions";
  const auto [narrower, wider] = std::minmax(c->fan_in, c->fan_out);
  if (narrower > 1 && (wider > widest_group || c->groups == 1)) {
    return fmt::format("it takes one input or output channel in a group, or groups of up to {}",
                       widest_group);
  }
  const bool is_channels_last = c->out.has_contiguous_channels() &&
                                (c->in.has_contiguous_channels() || c->in.image.channels == 1);
  const bool is_planar =
      !is_channels_last && c->in.has_contiguous_columns() && c->out.has_contiguous_columns();
  if (!is_channels_last && !is_planar && c->out.image.channels > 1)
    return "neither the channels nor the columns are contiguous in both images";
  if (c->block.prologue_kind.changes_values() || c->epilogue_kind().finishes_tiles()) {
    if (!c->block.refusal.empty()) return c->block.refusal;
    if (!is_channels_last || wider > 1 || c->dtype == DType::f64)
      return "it fuses a prologue, a gradient and sums only with channels last, one in each group, "
             "and not in f64";
  }
  return std::make_unique<Depthwise>(problem, *c, is_planar, limits);
}

}  // namespace

std::unique_ptr<const Algorithm> make_depthwise(Gpu& gpu) {
  return std::make_unique<RankedAlgorithm>(gpu, "depthwise", depthwise_for,
                                           BlockParts{.input_activation = true,
                                                      .input_affine = true,
                                                      .scale = true,
                                                      .statistics = true,
                                                      .activation_gradient = true,
                                                      .bias_gradient = true,
                                                      .wide_bias = true});
}

}  // namespace faltung::cuda
