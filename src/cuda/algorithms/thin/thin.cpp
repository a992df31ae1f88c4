#include "cuda/algorithms/thin/thin.hpp"

#include <algorithm>
#include <cstdlib>

#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr int most_thin_channels = 8;
// Under a single tap, these are no more than the slots of a small stem.
constexpr int most_pointwise_channels = 64;
constexpr int most_thin_slots = 1024;
constexpr int most_thin_sums = 32;

bool can_fold(const Correlation& c, const ImageLayout& thin) {
  const Window& window = c.axes[2];
  const Index longest =
      std::max({Index{c.in.image.space[2]} * window.upsample, Index{std::abs(c.pads[2])},
                Index{c.out.image.space[2]} * window.stride, Index{window.taps} * window.dilation});
  return thin.has_contiguous_channels() && thin.image.strides.space[2] == thin.image.channels &&
         longest * thin.image.channels < most_position;
}

FamilyOffer thin_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer offered = offer_correlation(problem);
  const auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  if (std::string reason = tensor_core_refusal(*c, limits); !reason.empty()) return reason;
  const int channels = std::min(c->fan_in, c->fan_out);
  const int most = c->taps() == 1 ? most_pointwise_channels : most_thin_channels;
  if (c->groups > 1 || channels > most)
    return fmt::format("it takes one group, with up to {} channels in or out", most);
  if (c->taps() > most_thin_slots / channels)
    return fmt::format("it takes up to {} taps on these channels", most_thin_slots / channels);
  if (c->is_gradient()) return thin_gradient(problem, *c, limits);
  const bool upsamples =
      std::ranges::any_of(c->axes, [](const Window& window) { return window.upsample > 1; });
  if (c->fan_in == channels && !upsamples) {
    if (c->block.prologue_kind.moves_pixels())
      return "with few input channels, it takes no prologue that moves pixels";
    return thin_inputs(*c, limits);
  }
  if (c->fan_out <= most) return thin_outputs(*c, limits);
  return "strided backward-data needs few channels in x";
}

}  // namespace

Thin::Thin(Correlation correlation, const GpuLimits& limits, bool has_thin_inputs,
           bool needs_channels)
    : c_(std::move(correlation)), limits_(limits) {
  ImageLayout& thin = has_thin_inputs ? c_.in : c_.out;
  if (needs_channels || !can_fold(c_, thin)) return;
  folded_ = std::exchange(thin.image.channels, 1);
  thin.image.space[2] *= folded_;
  thin.image.strides.space[2] = 1;
  thin.image.strides.channel = 0;
  Window& window = c_.axes[2];
  (has_thin_inputs ? window.stride : window.upsample) *= folded_;
  window.dilation *= folded_;
  c_.pads[2] *= folded_;
}

std::optional<ThinShape> Thin::shape_for_thin_inputs(const ThinInputTile& params,
                                                     int most_run) const {
  const Extents tile = params.extents;
  if (!is_modest(c_, tile) || Index{params.row_tiles} * params.column_tiles > most_thin_sums)
    return std::nullopt;
  ThinShape shape{{}, {}, c_.fan_in, folded_, params.row_tiles, params.column_tiles};
  shape.epilogue_kind = c_.epilogue_kind();
  const int column_step = tile[3] * c_.axes[2].stride;
  Extents inputs = tile;
  for (int axis = 0; axis < 3; ++axis) {
    const int run = axis == 2 ? column_run_of(c_.in, false, column_step) : 1;
    shape.axes[axis] = c_.window(axis, tile[axis + 1], 1, run);
    inputs[axis + 1] = shape.axes[axis].all_inputs();
  }
  choose_run(shape, most_run);
  inputs[3] = round_up(inputs[3] + folded_ - 1, shape.run);

  const int channels = c_.in.image.channels;
  const auto in = lay_out_tile(c_.in, {inputs, channels, channels, column_step, false, chunk()});
  // A sweep's lanes write pairs of floats, which meet the fewest banks in rows of whole sectors.
  const int bank_step = c_.is_gradient() || c_.out.has_contiguous_channels() ? 8 : chunk();
  const auto out =
      lay_out_tile(c_.out, {tile, shape.columns(), shape.columns(), tile[3], true, bank_step});
  if (!in || !out) return std::nullopt;
  shape.stage = {*in, *out};
  return shape;
}

// Longer runs take fewer loads, but may add idle slots, which multiply inputs by zeros.
void Thin::choose_run(ThinShape& shape, int most_run) const {
  const Window& window = shape.axes[2];
  const int steps = shape.steps(c_.element_bytes());
  for (int run = 2; run <= most_run && window.dilation == folded_; run *= 2) {
    ThinShape longer = shape;
    longer.run = run;
    longer.front = window.lead % run;
    const bool is_worth_it = c_.math.allow_transforms
                                 ? 5 * longer.steps(c_.element_bytes()) <= 6 * steps
                                 : longer.slots() == shape.slots();
    if (window.stride % run == 0 && is_worth_it) shape = longer;
  }
}

std::vector<int> Thin::column_tile_choices() const {
  const int tiles = ceil_div(c_.fan_out, 8);
  std::vector<int> choices;
  for (const int most : {4, 8, 16}) choices.push_back(ceil_div(tiles, ceil_div(tiles, most)));
  choices.erase(std::ranges::unique(choices).begin(), choices.end());
  return choices;
}

int Thin::slices(const ThinShape& shape) const { return ceil_div(c_.fan_out, shape.columns()); }

ThinShape packing_shape(const ThinShape& shape) {
  ThinShape plain = shape;
  plain.stage = {};
  plain.row_tiles = 1;
  plain.epilogue_kind = {};
  for (Window& window : plain.axes) window = {.taps = window.taps};
  return plain;
}

std::unique_ptr<const Algorithm> make_thin(Gpu& gpu) {
  return std::make_unique<RankedAlgorithm>(gpu, "thin", thin_for,
                                           BlockParts{.input_activation = true,
                                                      .padding_mode = true,
                                                      .gather = true,
                                                      .input_affine = true,
                                                      .scale = true,
                                                      .statistics = true,
                                                      .activation_gradient = true,
                                                      .bias_gradient = true,
                                                      .wide_bias = true});
}

}  // namespace faltung::cuda
