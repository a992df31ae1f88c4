#include "cuda/algorithms/depthwise/estimate.hpp"

#include <algorithm>

#include "cuda/tiling/plans.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// Past these the unrolled code is slow to compile and outgrows the instruction cache.
constexpr double most_unrolled_products = 3200;
constexpr double most_unrolled_loads = 200;
constexpr double line_bytes = 128;
// Of a sector.
constexpr double fetched_bytes = 32;
// With more, the threads' windows outgrow the L1 cache, and each access fetches its sectors anew.
constexpr int most_cached_taps = 2048;

class Tally {
 public:
  Tally(const Correlation& correlation, const DepthwiseShape& shape, const Tiling& tiling)
      : c_(correlation), shape_(shape), tiling_(tiling) {}

  double outputs() const { return double(height_.tile) * width_.tile * channels_; }
  double weights() const { return double(height_.block) * width_.block * channels_; }
  double products() const {
    return outputs() * height_.block * width_.block / height_.upsample / width_.upsample;
  }
  int input_rows() const { return count_used(height_); }
  int input_columns() const { return count_used(width_); }
  double loads() const {
    return double(input_rows()) * count_accesses(shape_.in, input_columns(), width_.lead > 0);
  }

  Cost inputs() const {
    const double read = channels_ / double(std::min(channels_, shape_.in.fan_out));
    const double elements = double(input_rows()) * input_columns() * read;
    const double step = double(width_.stride) / width_.upsample;
    Cost cost = accesses(loads(), elements, step, double(height_.stride) / height_.upsample);
    // The L1 cache serves most of the halo.
    const double own = std::min(elements, outputs() * step * height_.stride / height_.upsample);
    cost.bytes = warp_size * c_.element_bytes() * (0.7 * own + 0.3 * elements);
    return cost + Cost{4.0 * input_rows() + elements * shape_.prologue.instructions()};
  }

  Cost output_tile() const {
    const double count = output_accesses();
    Cost cost = accesses(count, outputs(), 1, 1);
    cost.bytes = warp_size * c_.element_bytes() * outputs();
    const EpilogueKind& kind = shape_.epilogue_kind;
    cost = (1 + kind.saved_tensors) * cost +
           Cost{outputs() * (kind.saved_tensors != 0 ? 30 : 0) + outputs() * 5 * kind.has_moments};
    if (kind.saved_tensors != 0) cost.trips += 1;
    // Each store that covers part of a sector is a write of its own.
    if (shape_.is_planar() && !c_.is_gradient())
      cost.bytes *= std::min(count / height_.tile, 32.0 / c_.element_bytes() / shape_.out.columns);
    return cost;
  }

  Cost weight_loads() const {
    const double taps = weights() / channels_;
    const double conversions = c_.element_bytes() == 2 ? weights() : 0;
    if (shape_.is_in_place == 0) return {taps * parts_of(channels_, 4), weights()};
    const double tiles = shape_.is_planar() ? tiles_per_plane() : 1;
    const double span = warp_size / tiles * channels_ * c_.taps() * c_.element_bytes();
    return {taps + conversions, taps * std::min<double>(warp_size, 1 + span / line_bytes)};
  }

  int registers() const {
    const double words = c_.element_bytes() == 8 ? 2 : 1;
    const double inputs = std::min(input_columns(), shape_.is_planar() ? 20 : 8) * channels_;
    // In a loop the compiler starts most loads at once, and would sooner spill than wait.
    const double loaded = std::max(
        loads(), double(input_rows()) * input_columns() * channels_ * c_.element_bytes() / 4);
    if (c_.is_gradient()) {
      const double live_rows = std::min(height_.tile, height_.block + 1);
      const double dy = std::max(outputs() * c_.element_bytes() / 4, output_accesses());
      return int(weights() * words +
                 std::max(40 + (live_rows * width_.tile * channels_ + inputs) * words,
                          30 + 0.65 * (loaded + dy)));
    }
    // A row of weights stays in registers from the first output row that needs it to the last.
    const double live_weights =
        std::min(height_.block, height_.tile * height_.stride) * channels_ *
        (height_.tile > 1 ? width_.block : std::min(width_.block, width_.tile + 4));
    const bool loops = shape_.blocks() * Index{c_.fan_in} > 1;
    const double sums = shape_.blocks_per_chain > 0 ? 2 * outputs() : outputs();
    return int(32 + (sums + live_weights) * words +
               std::max(inputs * words, loops ? 0.4 * loaded : 0));
  }

  // The compiler starts as many loads as it has registers for.
  double trips(const Cost& loading) const {
    return 0.6 + loading.bytes / warp_size / 4 / (0.4 * registers());
  }

 private:
  static int count_used(const Window& window) {
    return std::min(window.inputs() - window.first_input(), window.tile * window.block);
  }

  double output_accesses() const {
    return height_.tile * count_accesses(shape_.out, width_.tile, false);
  }

  double tiles_per_plane() const {
    return double(tiling_.space[0].value) * tiling_.space[1].value * tiling_.space[2].value;
  }

  int count_accesses(const RowAccess& access, int columns, bool is_offset) const {
    if (access.columns > 1) return parts_of(columns, access.columns) + (is_offset ? 1 : 0);
    return columns * (access.fan_in * access.fan_out > 1 ? parts_of(channels_, access.fan_out) : 1);
  }

  // An access takes an address, a bounds test and its conversions, and a cycle for each line that
  // the warp touches.
  Cost accesses(double count, double elements, double column_step, double row_step) const {
    const double bytes = c_.element_bytes();
    double lines = 1 + warp_size * bytes * elements / count / line_bytes;
    if (shape_.is_planar()) {
      const double across = std::min<double>(warp_size, tiling_.space[2].value);
      const double row = across * width_.tile * column_step * bytes;
      const double rows = warp_size / across;
      lines = std::min({double(warp_size), rows * (0.8 + row / line_bytes),
                        1 + rows * row * height_.tile * row_step / line_bytes});
    }
    const double conversions = bytes == 2 ? elements : 0;
    return {count * (shape_.is_planar() ? 3 : 4) + conversions + elements * bytes / 8,
            count * std::max(lines, elements / count * bytes / 4)};
  }

  const Correlation& c_;
  const DepthwiseShape& shape_;
  const Tiling& tiling_;
  const Window& height_ = shape_.axes[1];
  const Window& width_ = shape_.axes[2];
  int channels_ = shape_.out.channels;
};

}  // namespace

std::optional<CostEstimate> depthwise_estimate(const Correlation& correlation,
                                               const DepthwiseShape& shape, const Tiling& tiling,
                                               int lanes, const GpuLimits& limits) {
  const Tally tally(correlation, shape, tiling);
  if (tally.products() > most_unrolled_products || tally.loads() > most_unrolled_loads)
    return std::nullopt;
  const EpilogueKind& kind = shape.epilogue_kind;
  const int block_terms = 2 * int(shape.prologue.coefficient_bytes != 0) + 4 * kind.has_moments +
                          4 * kind.saved_tensors;
  const int saved_words = int(tally.outputs()) * kind.saved_tensors * correlation.element_bytes() /
                          std::min(4, shape.out.channels * correlation.element_bytes());
  const Block block{depthwise_threads,
                    tally.registers() + block_terms * shape.out.channels + saved_words};
  if (resident_blocks(block, limits) == 0) return std::nullopt;
  const Index blocks = Index{shape.blocks()} * correlation.fan_in;
  const Cost arithmetic{tally.products() * (correlation.dtype == DType::f64 ? 2 : 1)};

  if (correlation.is_gradient()) {
    Cost per_round = tally.inputs() + tally.output_tile();
    per_round.trips = tally.trips(per_round);
    const double sums = tally.weights();
    if (blocks * tiling.channels.value > Gpu::most_blocks / 2) return std::nullopt;
    const int tile = shape.axes[1].tile * shape.axes[2].tile;
    return split(
        {blocks * tiling.channels.value,
         block,
         ceil_div<Index>(tiling.count, depthwise_threads / lanes),
         per_round + arithmetic + Cost{70 + tally.outputs()},
         {200 + 10 * sums, 4 * sums, 0, 0, 1},
         partial_bytes_of(correlation),
         false,
         correlation.needs_short_chains() ? std::max(1, most_chain / tile) : most_position},
        limits);
  }

  Cost per_block = tally.inputs();
  per_block.trips = tally.trips(per_block);
  Cost all_blocks = double(blocks) * (per_block + tally.weight_loads() + arithmetic + Cost{20});
  // Later blocks mostly find their inputs in a cache.
  const double cached = 0.4 + 0.6 / double(shape.blocks());
  all_blocks.trips *= cached;
  all_blocks.bytes *= cached;
  if (correlation.taps() > most_cached_taps)
    all_blocks.bytes = std::max(all_blocks.bytes, fetched_bytes * all_blocks.cache_cycles);
  const double packing =
      shape.is_in_place != 0
          ? 0
          : packing_seconds(4 * double(packed_words(correlation, shape)), limits);
  const Cost tile = all_blocks + tally.output_tile() + Cost{70 + tally.outputs()};
  if (kind.has_moments == 0)
    return CostEstimate{double(ceil_div<Index>(tiling.count, depthwise_threads)), block, tile,
                        packing};
  const SummingWalk walk = summing_walk(correlation, tiling, lanes, limits);
  const unsigned results = tiling.count / walk.tiles;
  return CostEstimate{double(results) * walk.slices.value, block,
                      walk.rounds * tile + Cost{100.0 + 60 * shape.out.channels}, packing};
}

SummingWalk summing_walk(const Correlation& correlation, const Tiling& tiling, int lanes,
                         const GpuLimits& limits) {
  // Many rounds leave few moments, and many blocks balance the load.
  constexpr Index most_rounds = 16;
  constexpr Index least_blocks_per_multiprocessor = 16;
  const Index parts = correlation.block.summary_groups > 0 ? correlation.out.image.batch : 1;
  const Index tiles = tiling.count / tiling.channels.value / parts;
  const auto turns = ceil_div<Index>(tiles, depthwise_threads / lanes);
  const Index blocks = turns * parts * tiling.channels.value;
  const Index rounds =
      std::clamp<Index>(blocks / (least_blocks_per_multiprocessor * limits.multiprocessors), 1,
                        std::min(most_rounds, turns));
  return {divisor_of(lanes), divisor_of(ceil_div(turns, rounds)), static_cast<unsigned>(tiles),
          int(rounds)};
}

Index packed_words(const Correlation& correlation, const DepthwiseShape& shape) {
  return round_up<Index>(correlation.out.image.channels,
                         Index{vectors_per_filter_group} * shape.out.channels) *
         correlation.fan_in * correlation.taps();
}

}  // namespace faltung::cuda
