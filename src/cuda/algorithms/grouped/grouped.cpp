#include "cuda/algorithms/grouped/grouped.hpp"

#include <algorithm>
#include <numeric>

#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// A block holds all of a group's channels. Wider dense layers are what cuDNN is best at.
constexpr int most_group_channels = 128;
constexpr int most_dense_channels = 64;
constexpr int most_block_channels = 256;
constexpr int most_phases = 16;
constexpr int most_sum_tiles = 32;

FamilyOffer grouped_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer offered = offer_correlation(problem);
  const auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  if (std::string reason = tensor_core_refusal(*c, limits); !reason.empty()) return reason;
  const int channels = std::max(c->fan_in, c->fan_out);
  if (channels == 1 || channels > (c->groups > 1 ? most_group_channels : most_dense_channels)) {
    return fmt::format("it takes groups of 2 to {} channels, and dense layers of up to {}",
                       most_group_channels, most_dense_channels);
  }
  if (double(c->axes[0].upsample) * c->axes[1].upsample * c->axes[2].upsample > most_phases)
    return fmt::format("the product of the strides is more than {}", most_phases);
  if (c->is_gradient()) return grouped_gradient(problem, *c, limits);
  return grouped_sweep(*c, limits);
}

}  // namespace

void Grouped::for_each_tile(const std::function<void(GroupedParams)>& add) const {
  const int whole = std::lcm(8 / std::gcd(c_.fan_in, 8), 8 / std::gcd(c_.fan_out, 8));
  for (int merged = 1; merged <= std::min(whole, 2 * c_.groups - 1); merged *= 2) {
    const int outs = padded_to(merged * c_.fan_out, 8);
    const int widest = std::max(outs, padded_to(merged * c_.fan_in, 8));
    const bool has_room = merged < c_.groups && 2 * merged * std::max(c_.fan_in, c_.fan_out) <= 8;
    if (has_room && can_merge()) continue;
    const int most_bundles = merged == whole ? std::max(1, 96 / widest) : 1;
    for (int bundles = 1; bundles <= std::min(most_bundles, ceil_div(c_.groups, merged));
         ++bundles) {
      if (bundles > 4 && bundles % 4 != 0) continue;
      const int channels = bundles * widest;
      for (const auto& [n, d, h, w] : tiles_for(c_, std::lcm(2, c_.axes[2].upsample),
                                                std::max(32, 2048 / channels), 32768 / channels)) {
        for (int columns = std::min(outs / 8, 8); 3 * columns >= std::min(outs / 8, 8); --columns) {
          if (outs / 8 % columns == 0) add({{n, d, h, w}, merged, bundles, 0, columns});
        }
      }
    }
  }
}

std::optional<GroupedLayout> Grouped::begin_layout(const GroupedParams& params) const {
  const Extents tile = params.tile;
  if (std::max({params.merged, params.bundles, params.row_tiles, params.column_tiles, params.warps,
                params.k_slices}) > most_block_channels) {
    return std::nullopt;
  }
  GroupedShape shape{{},
                     {},
                     c_.fan_in,
                     c_.fan_out,
                     params.merged,
                     params.bundles,
                     params.row_tiles,
                     params.column_tiles,
                     1,
                     c_.epilogue_kind()};
  const int ins = shape.merged * shape.fan_in;
  const int outs = shape.merged * shape.fan_out;
  const bool is_padded = ins != shape.ins() || outs != shape.outs();
  if (!is_modest(c_, tile) || (shape.merged > 1 && !can_merge()) ||
      (is_padded && shape.bundles > 1) || shape.outs() / 8 % shape.column_tiles != 0 ||
      std::max(shape.ins(), shape.outs()) > most_block_channels / shape.bundles ||
      shape.row_tiles * shape.column_tiles > most_sum_tiles) {
    return std::nullopt;
  }
  const int column_step = tile[3] * c_.axes[2].stride / c_.axes[2].upsample;
  Extents inputs = tile;
  for (int axis = 0; axis < 3; ++axis) {
    if (tile[axis + 1] % c_.axes[axis].upsample != 0) return std::nullopt;
    shape.axes[axis] =
        c_.window(axis, tile[axis + 1], 1, axis == 2 ? column_run_of(c_.in, true, column_step) : 1);
    inputs[axis + 1] = shape.axes[axis].all_inputs();
  }
  const int bank_step = c_.is_gradient() ? 8 : 16 / c_.element_bytes();
  const auto in =
      lay_out_tile(c_.in, {inputs, shape.bundles * shape.ins(), ins, column_step, true, bank_step});
  const auto out =
      lay_out_tile(c_.out, {tile, shape.bundles * shape.outs(), outs, tile[3], true, 8});
  const auto tiling =
      c_.tiling(shape.axes, ceil_div(c_.groups, shape.merged * shape.bundles), tile[0]);
  if (!in || !out || !tiling || !can_finish(c_, *out, 1)) return std::nullopt;
  shape.stage = {*in, *out};
  shape.stage.in.prologue = c_.block.prologue_kind;
  return {{shape, *tiling, {}}};
}

double Grouped::conflicts_of(const GroupedShape& shape) {
  const Window& width = shape.axes[2];
  const int columns = width.tile / width.upsample;
  if (width.stride % 2 == 0) return 2;
  return columns % 8 == 0 ? 1 : std::min(2.0, 1 + 6.0 / columns);
}

std::unique_ptr<const Algorithm> make_grouped(Gpu& gpu) {
  BlockParts parts = staged_parts;
  parts.bias_gradient = true;
  return std::make_unique<RankedAlgorithm>(gpu, "grouped", grouped_for, parts);
}

}  // namespace faltung::cuda
