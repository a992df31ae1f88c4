#include "cuda/algorithms/dense/dense.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// With fewer, most of each product would be padding.
constexpr int least_dense_channels = 16;
// The taps are unrolled, and each phase of a stride is a plane of the input tile or a set of sums.
constexpr int most_dense_taps = 64;
constexpr int most_dense_phases = 16;
constexpr int most_buffer_channels = 512;

FamilyOffer dense_for(const Problem& problem, const GpuLimits& limits) {
  CorrelationOffer offered = offer_correlation(problem);
  auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  *c = without_idle_taps(*c);
  if (limits.architecture != 90) return "it needs the tensor cores of sm_90";
  if (std::string reason = tensor_core_refusal(*c, limits); !reason.empty()) return reason;
  if (std::min(c->fan_in, c->fan_out) < least_dense_channels)
    return fmt::format("it takes groups of {} channels or more", least_dense_channels);
  if (c->taps() > most_dense_taps) return fmt::format("it takes up to {} taps", most_dense_taps);
  double phases = 1;
  for (const Window& window : c->axes) phases *= window.stride * window.upsample;
  if (phases > most_dense_phases)
    return fmt::format("the product of the strides is more than {}", most_dense_phases);
  if (c->is_gradient()) return dense_gradient(problem, *c, limits);
  return dense_sweep(*c, limits);
}

// Those that cut an axis into even parts.
std::set<int> even_extents(int size, int step, int least, int most) {
  std::set<int> extents;
  const int steps = ceil_div(size, step);
  for (int count = std::min(steps, most / step); count > 0; count -= 1 + count / 16) {
    const int extent = ceil_div(steps, ceil_div(steps, count)) * step;
    if (extent >= std::min(least, size)) extents.insert(extent);
  }
  return extents;
}

}  // namespace

std::vector<Extents> Dense::tiles_up_to(int most) const {
  const Image& out = c_.out.image;
  const auto& [depth, height, width] = c_.axes;
  const int width_step = std::lcm(column_run_of(c_.out, true, 2), width.upsample);
  std::vector<Extents> tiles;
  for (const int w : even_extents(out.space[2], width_step, 12, most)) {
    for (const int h : even_extents(out.space[1], height.upsample, 1, most / w)) {
      for (const int d : even_extents(out.space[0], depth.upsample, 1, most / w / h)) {
        const bool has_rows = w >= out.space[2];
        const bool has_images = has_rows && h >= out.space[1] && d >= out.space[0];
        for (const int n : even_extents(out.batch, 1, 1, has_images ? most / w / h / d : 1)) {
          if (has_rows || 4 * d * h * w > most) tiles.push_back({n, d, h, w});
        }
      }
    }
  }
  return tiles;
}

int Dense::lay_out_axis(DenseShape& shape, int axis, int tile) const {
  SharedTile& smem = shape.in;
  Window& window = shape.axes[axis];
  const int under_tile = tile * c_.axes[axis].stride / c_.axes[axis].upsample;
  const int run = axis == 2 ? column_run_of(c_.in, true, under_tile) : 1;
  // Where one tile spans the image, only the image is loaded. The zeros before the next row then
  // serve as those after this one.
  const bool spans = c_.has_zero_padding() && c_.pads[axis] >= 0 &&
                     c_.out.image.space[axis] <= tile && c_.in.image.space[axis] <= under_tile;
  window = c_.window(axis, tile, 1, spans ? 1 : run);
  smem.phases[axis] = window.stride;
  if (axis == 2) smem.column_run = run;
  if (!spans) {
    smem.space[axis] = round_up(window.all_inputs(), run);
    return std::max(smem.space[axis], under_tile);
  }
  const int front = (c_.pads[axis] + window.lead) / window.upsample;
  smem.fronts[axis] = front;
  smem.space[axis] = under_tile;
  return std::max(front + under_tile, window.all_inputs() - front);
}

std::optional<DenseShape> Dense::begin_shape(const DenseParams& params) const {
  const Extents tile = params.tile;
  const int channels = params.channels;
  if (!is_modest(c_, tile) || channels > most_buffer_channels || channels % 8 != 0 ||
      params.warpgroups >= resident_warpgroups) {
    return std::nullopt;
  }
  DenseShape shape;
  shape.warpgroups = params.warpgroups;
  shape.epilogue_kind = c_.epilogue_kind();
  const auto is_copied = [](const ImageLayout& image) {
    return image.element_bytes == 2 && image.channel_run() == 8;
  };
  shape.loads_ahead = c_.is_gradient() && is_copied(c_.in) && is_copied(c_.out) ? 1 : 0;
  SharedTile& smem = shape.in;
  smem = {tile[0], channels};
  smem.prologue = c_.block.prologue_kind;
  smem.channel_pitch = 1;
  smem.is_channels_last = c_.in.has_contiguous_channels() ? 1 : 0;
  smem.channel_run = smem.is_channels_last != 0
                         ? run_dividing(std::gcd(c_.fan_in, channels), c_.in.channel_run())
                         : chunk();
  double pitch = chunk();
  int pixels = 1;
  for (int axis = 2; axis >= 0; --axis) {
    if (tile[axis + 1] % c_.axes[axis].upsample != 0) return std::nullopt;
    smem.pitches[axis] = int(pitch);
    pitch *= ceil_div(lay_out_axis(shape, axis, tile[axis + 1]), c_.axes[axis].stride);
    pixels *= tile[axis + 1];
    // A gradient reads eight pixels at once. Across short rows too, they should meet all banks.
    if (c_.is_gradient() && tile[3] < 8 && pixels % 8 != 0)
      pitch += double((pixels - Index(pitch) / chunk()) & 7) * chunk();
    if (pitch * tile[0] > limits_.shared_bytes_per_block) return std::nullopt;
  }
  smem.image_pitch = int(pitch);

  // A plane ends after the last slot that is written or that a product reads.
  int plane = (tile[0] - 1) * smem.image_pitch + 8 * chunk();
  for (int axis = 0; axis < 3; ++axis) {
    const int slots = std::max(smem.fronts[axis] + smem.space[axis], shape.axes[axis].all_inputs());
    plane += (slots - 1) / smem.phases[axis] * smem.pitches[axis];
  }
  for (int axis = 2; axis >= 0; --axis) {
    smem.phase_pitches[axis] = plane;
    plane *= smem.phases[axis];
  }
  cut_into_chunks(smem, plane / chunk(), channels / chunk());
  if (!can_move(c_.in, smem)) return std::nullopt;
  fit_units(smem, shape, c_.in, c_.fan_in);
  return shape;
}

void Dense::cut_into_chunks(SharedTile& smem, int slots, int chunks) const {
  // Lanes that write different chunks of a few pixels then meet different banks. So do those of a
  // gradient that read two chunks of floats.
  int skew = 8 / run_dividing(chunks, 8);
  if (c_.is_gradient() && smem.channel_pitch == 1 && c_.element_bytes() == 4) skew = 4;
  if (smem.channel_pitch != 1) skew = 1;
  smem.chunk = chunk();
  smem.chunk_pitch = (round_up(slots + 8 - skew, 8) - 8 + skew) * chunk();
  smem.size = int(std::min<Index>(round_up<Index>(Index{smem.chunk_pitch} * chunks, 64), 1 << 24));
}

void Dense::fit_units(SharedTile& smem, const DenseShape& shape, const ImageLayout& layout,
                      int fan) const {
  smem.words_in_flight = shape.producer_registers() - 32;
  if (smem.is_channels_last != 0) return;
  const auto with_run = [&](int run) {
    SharedTile other = smem;
    other.channel_run = run;
    other.has_whole_units = fan % run == 0 ? 1 : 0;
    return other;
  };
  const auto trips = [&](const SharedTile& one) {
    return waiting_trips(moving_cost(layout, one, shape.producers() * warpgroup_threads, true));
  };
  // Units of more channels take less index arithmetic, but may leave threads idle.
  const int words = ceil_div(smem.column_run * c_.element_bytes(), 4);
  smem = with_run(smem.channel_run);
  for (int run = 2 * smem.channel_run;
       smem.channels % run == 0 && run * words <= smem.words_in_flight; run *= 2) {
    if (smem.channel_pitch == 1 && trips(with_run(run)) < trips(smem)) smem = with_run(run);
  }
}

std::optional<Block> Dense::fit_buffers(DenseShape& shape, int buffer_size, int other_size,
                                        int least_bytes) const {
  const int blocks = resident_warpgroups * warpgroup_threads / shape.threads();
  const auto block_with = [&](int buffers) {
    return Block{shape.threads(), mean_registers,
                 barrier_bytes + std::max(least_bytes, (buffers * buffer_size + other_size) *
                                                           c_.element_bytes())};
  };
  // The warpgroups' register budgets rely on this number of blocks.
  for (shape.buffers = most_buffers; shape.buffers >= 2; --shape.buffers) {
    if (resident_blocks(block_with(shape.buffers), limits_) == blocks)
      return block_with(shape.buffers);
  }
  return std::nullopt;
}

Cost Dense::mean_cost(const DenseShape& shape, const Cost& loading, const Cost& multiplying) {
  const double share = double(shape.producers()) / (shape.producers() + shape.warpgroups);
  Cost cost = share * loading + (1 - share) * multiplying;
  cost.trips = std::max(0.0, std::max(waiting_trips(loading), waiting_trips(multiplying)) -
                                 (waiting_trips(cost) - cost.trips));
  return cost;
}

Cost Dense::product_cost(int columns) { return {4, columns / 16.0, std::max(columns, 32) / 8.0}; }

std::unique_ptr<const Algorithm> make_dense(Gpu& gpu) {
  return std::make_unique<RankedAlgorithm>(gpu, "dense", dense_for, staged_parts);
}

}  // namespace faltung::cuda
