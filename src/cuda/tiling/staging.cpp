#include "cuda/tiling/staging.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// The kernels' short divisions rely on this.
constexpr double most_tile_elements = 1 << 16;

std::set<int> extents_for(int size, int step, int most) {
  std::set<int> extents;
  const int steps = ceil_div(size, step);
  for (const int parts : {1, 2, 3, 4, 7}) extents.insert(ceil_div(steps, parts) * step);
  for (int count = 1; count < 2 * steps && count <= most; count *= 2) extents.insert(count * step);
  std::erase_if(extents, [&](int extent) { return extent > std::max(most, step); });
  return extents;
}

int odd_multiple(int length, int step) { return (ceil_div(length, step) | 1) * step; }

}  // namespace

bool can_move(const ImageLayout& layout, const SharedTile& smem) {
  const Image& image = layout.image;
  const auto reach = [](int extent, Index stride) { return extent * std::abs(double(stride)); };
  double sum =
      reach(smem.images - 1, image.strides.outer) + reach(smem.channels - 1, image.strides.channel);
  for (int axis = 0; axis < 3; ++axis)
    sum += reach(smem.space[axis] - 1, image.strides.space[axis]);
  return sum < 0x1p31 &&
         double(smem.images) * smem.channels * smem.space[0] * smem.space[1] * smem.space[2] <=
             2 * most_tile_elements;
}

Cost moving_cost(const ImageLayout& layout, const SharedTile& smem, int threads, bool loads) {
  const Image& image = layout.image;
  const int bytes = layout.element_bytes;
  const bool is_last = smem.is_channels_last != 0;
  const double length = is_last ? smem.channel_run : smem.column_run;
  const double count = is_last ? smem.column_run : smem.channel_run;
  const double words = std::ceil(length * bytes / 4) * count;
  const int box_rounds = smem.box_for(threads).rounds;
  const double rounds = box_rounds > 0 ? box_rounds : std::ceil(double(smem.units()) / threads);

  double inside = std::min(1.0, double(image.channels) / smem.channels);
  for (int axis = 0; axis < 3; ++axis)
    inside *= std::min(1.0, double(image.space[axis]) / smem.space[axis]);
  // The bytes that are contiguous in the image.
  double span = bytes * (is_last ? std::min(smem.channels, image.channels) : 1);
  const bool takes_rows = !is_last || smem.channels >= image.channels;
  if (takes_rows) span *= std::min(smem.space[2], image.space[2]);
  if (takes_rows && smem.space[2] >= image.space[2])
    span *= std::min(smem.space[1], image.space[1]);
  const double lines = inside * warp_size * length * bytes * (1 / span + 1.0 / 128);

  const bool is_direct = loads && smem.copies_directly(bytes);
  const double shared_accesses = smem.transposes() ? length * std::ceil(count * bytes / 16) : 1;
  const double conflicts = smem.transposes() && !is_last ? length : 1;
  Cost unit{(box_rounds > 0 ? 10 + 14 / rounds : 24) + 3 * count + shared_accesses,
            count * std::max(1.0, lines) + std::max(words, shared_accesses) * conflicts};
  if (!is_direct) unit.instructions += words * (bytes == 4 && loads ? 3 : 1);
  const PrologueKind& prologue = smem.prologue;
  if (prologue.moves_pixels()) unit.instructions += 16;
  const bool keeps_channels = threads % (smem.channels / smem.channel_run) == 0;
  if (prologue.coefficient_bytes != 0 && !keeps_channels)
    unit = unit + Cost{8 + 2 * length, 4 * words};
  if (prologue.changes_values())
    unit = unit + Cost{12 + length * count * prologue.instructions(), is_direct ? 2 * words : 0};
  Cost cost = rounds * unit;
  cost.bytes = inside * smem.units() * length * count * bytes * warp_size / threads *
               (span < 32 ? 32 / span : 1 + 16 / span);
  if (loads) cost.trips = is_direct ? 1 : std::ceil(rounds / smem.units_in_flight(bytes));
  return cost;
}

std::string tensor_core_refusal(const Correlation& correlation, const GpuLimits& limits) {
  if (limits.architecture < 80) return "it needs the tensor cores of sm_80 or later";
  const bool is_tf32 = correlation.dtype == DType::f32 && correlation.math.allow_tf32;
  if (correlation.element_bytes() != 2 && !is_tf32)
    return "it takes bf16, f16, or f32 with allow_tf32";
  return correlation.block.refusal;
}

bool can_finish(const Correlation& correlation, const SharedTile& out, int tiles) {
  const EpilogueKind kind = correlation.epilogue_kind();
  return !kind.finishes_tiles() ||
         (out.lanes_for(tiles) <= warp_size &&
          (!correlation.block.is_per_sample || out.images == 1) &&
          (kind.norm == 0 || correlation.fan_out <= tiles * out.channels));
}

std::vector<Extents> tiles_for(const Correlation& correlation, int width_step, int least,
                               int most) {
  const Image& out = correlation.out.image;
  const auto& axes = correlation.axes;
  const auto depths = extents_for(out.space[0], axes[0].upsample, 8);
  const auto heights = extents_for(out.space[1], axes[1].upsample, 128);
  const auto widths = extents_for(out.space[2], width_step, most);
  std::vector<Extents> tiles;
  for (const int depth : depths) {
    for (const int height : heights) {
      for (const int width : widths) {
        const bool covers =
            depth >= out.space[0] && height >= out.space[1] && width >= out.space[2];
        // Narrow tiles of a wide image have the most halo and the shortest runs.
        if (width < std::min(out.space[2], 16) && width_step < 8) continue;
        for (int images = 1; images <= (covers ? 16 : 1); images *= 2) {
          const Index pixels = Index{images} * depth * height * width;
          if (pixels <= most && (pixels >= least || covers))
            tiles.push_back({images, depth, height, width});
        }
      }
    }
  }
  return tiles;
}

bool is_modest(const Correlation& correlation, const Extents& tile) {
  double inputs = tile[0];
  for (int axis = 0; axis < 3; ++axis) {
    const Window& window = correlation.axes[axis];
    inputs *= std::max(double(tile[axis + 1]), (double(tile[axis + 1] - 1) * window.stride +
                                                double(window.taps - 1) * window.dilation + 1));
  }
  return inputs < most_tile_elements;
}

int column_run_of(const ImageLayout& layout, bool holds_pixels, int column_step) {
  const int word = 4 / layout.element_bytes;
  if (layout.has_contiguous_channels()) return holds_pixels ? 1 : word;
  const int run = run_dividing(column_step, layout.column_run());
  return holds_pixels ? std::min(run, word) : run;
}

std::optional<SharedTile> lay_out_tile(const ImageLayout& layout, const TileRequest& request) {
  const auto& [images, depth, height, width] = request.extents;
  if (double(images) * depth * height * width * request.channels > most_tile_elements)
    return std::nullopt;
  SharedTile smem{images, request.channels, {depth, height, width}};
  smem.is_channels_last = layout.has_contiguous_channels() ? 1 : 0;
  smem.column_run = column_run_of(layout, request.holds_pixels, request.column_step);
  smem.space[2] = round_up(width, smem.column_run);
  if (smem.is_channels_last != 0) {
    smem.channel_run = run_dividing(request.channel_step, layout.channel_run());
  } else if (request.holds_pixels) {
    smem.channel_run = 16 / layout.element_bytes;
  }
  smem.has_whole_units = smem.is_channels_last == 0 &&
                                 request.channel_step % smem.channel_run == 0 &&
                                 layout.image.channels % smem.channel_run == 0
                             ? 1
                             : 0;

  smem.pitches[2] = request.holds_pixels ? odd_multiple(smem.channels, request.bank_step) : 1;
  smem.pitches[1] = request.holds_pixels ? smem.pitches[2] * smem.space[2]
                                         : odd_multiple(smem.space[2], request.bank_step);
  smem.pitches[0] = smem.pitches[1] * height;
  smem.image_pitch = smem.pitches[0] * depth;
  smem.channel_pitch = request.holds_pixels ? 1 : smem.image_pitch * images;
  smem.size = round_up(smem.image_pitch * images * (request.holds_pixels ? 1 : smem.channels), 64);
  return can_move(layout, smem) ? std::optional(smem) : std::nullopt;
}

Cost staging_cost(const Correlation& correlation, const Stage& stage) {
  const bool is_gradient = correlation.is_gradient();
  const Cost out = moving_cost(correlation.out, stage.out, stage.threads(), is_gradient);
  Cost cost = moving_cost(correlation.in, stage.in, stage.threads(), true) + out + Cost{100};
  cost = cost + (correlation.epilogue_kind().passes() - 1) * out;
  if (is_gradient && stage.out.copies_directly(correlation.element_bytes())) cost.trips -= 1;
  if (stage.buffers == 2) cost.trips /= 2;
  return cost;
}

}  // namespace faltung::cuda
