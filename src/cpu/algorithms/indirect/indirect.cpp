#include "cpu/algorithms/indirect/indirect.hpp"

#include <fmt/core.h>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/algorithms/indirect/patches.hpp"
#include "cpu/algorithms/indirect/relayout.hpp"
#include "cpu/kernels/pairs.hpp"
#include "problem/operands.hpp"

namespace faltung::cpu {
namespace {

// Each has a row in a task's table.
constexpr Index most_taps = 1024;
// With fewer, a tile of sums spends its time on addresses.
constexpr Index least_channels = 4;
// With more, a tap's addresses cost little.
constexpr Index most_joined_channels = 24;
// With more vectors of results, the lanes along them are well filled.
constexpr Index most_dot_vectors = 3;
// A tap that is added alone has to repay loading and storing its sums.
constexpr Index least_tap_channels = 16;
constexpr double most_visible = 0.88;
// More pixels repay packing the filter.
constexpr double most_unpacked_pixels = 24;

Index taps_of(const Correlation& correlation) {
  const Coordinates& filter = correlation.shapes.filter.size;
  return filter[z_axis] * filter[y_axis] * filter[x_axis];
}

constexpr std::array outside_channels{outer_axis, z_axis, y_axis, x_axis, group_axis};

Axis paired_axis(const Correlation& correlation) {
  return is_depthwise(correlation) ? group_axis : channel_axis;
}

bool has_whole_pairs(const Correlation& correlation) {
  const Parties& shapes = correlation.shapes;
  const Axis paired = paired_axis(correlation);
  const auto is_even = [&](Axis axis) {
    const auto in = [&](const Volume& tensor) {
      return tensor.size[axis] == 1 || tensor.stride[axis] % 2 == 0;
    };
    return axis == paired || (in(shapes.image) && in(shapes.result));
  };
  const auto bias_lies_at = [&](Axis axis, Index stride) {
    return !shapes.bias || shapes.bias->size[axis] == 1 || shapes.bias->stride[axis] == stride;
  };
  return shapes.image.size[paired] % 2 == 0 && std::ranges::all_of(outside_channels, is_even) &&
         bias_lies_at(channel_axis, 1) &&
         bias_lies_at(group_axis, shapes.result.size[channel_axis]);
}

std::string refusal_to_slide(const Correlation& correlation) {
  const Parties& shapes = correlation.shapes;
  const Index lanes = indirect_kernels().lanes;
  const Index channels = shapes.result.size[group_axis];
  if (channels < std::max<Index>(lanes, 2)) return "the channels do not fill a vector";
  if (shapes.image.stride[group_axis] != 1 || shapes.result.stride[group_axis] != 1 ||
      (shapes.bias && shapes.bias->stride[group_axis] != 1))
    return "the channels of a pixel do not adjoin";
  if (taps_of(correlation) > most_chain)
    return fmt::format("the filter has more than {} taps", most_chain);
  if (correlation.pass != Pass::backward_filter && correlation.epilogue.beta != 0 &&
      channels % lanes != 0)
    return "with a beta, the channels must fill whole vectors";
  return "";
}

// Chains are half full at least, and their sums are one more chain.
constexpr Index most_staged_terms = most_chain * most_chain / 2;

std::string refusal_to_multiply(const Correlation& correlation, Form form = Form::usual) {
  if (correlation.pass == Pass::backward_filter)
    return "it has backward-filter only for depthwise layers";
  const Index taps = taps_of(correlation);
  const Parties& shapes = correlation.shapes;
  const Index channels = shapes.image.size[channel_axis];
  const bool gathers = gathers_patches(correlation);
  if (!gathers &&
      channels * (joins_taps(correlation) ? shapes.filter.size[x_axis] : 1) < least_channels)
    return fmt::format("a group reads fewer than {} channels", least_channels);
  if ((!gathers && channels > 1 && shapes.image.stride[channel_axis] != 1) ||
      (shapes.result.size[channel_axis] > 1 && shapes.result.stride[channel_axis] != 1))
    return "the channels of a pixel do not adjoin";
  const bool is_paired = correlation.dtype == DType::bf16;
  const Index most_terms = is_paired ? most_paired_terms : most_staged_terms;
  if (taps > most_taps || (form != Form::dots && taps * channels > most_terms))
    return "a result sums too many terms";
  return "";
}

bool suits_dots(const Correlation& correlation) {
  const Index lanes = std::max<Index>(indirect_kernels().lanes, 4);
  const Coordinates& size = correlation.shapes.result.size;
  const Index results = size[channel_axis];
  const bool has_few_results =
      results == lanes || (results < most_dot_vectors * lanes && results % lanes != 0);
  const bool has_few_pixels =
      pixels_in(size) <= most_unpacked_pixels && dots_read_filter_in_place(correlation);
  return correlation.shapes.image.size[channel_axis] >= std::max(least_channels, lanes * 3 / 4) &&
         (has_few_results || has_few_pixels);
}

// Whether its sums are too long for the other configs.
bool needs_dots(const Problem& problem) {
  if (problem.dtype() != DType::f32 || block_parts(problem).scale) return false;
  const Correlation correlation(problem);
  return !refusal_to_multiply(correlation).empty() &&
         refusal_to_multiply(correlation, Form::dots).empty() && suits_dots(correlation);
}

bool suits_single_taps(const Correlation& correlation) {
  const Index channels = correlation.shapes.image.size[channel_axis];
  // Their sums are one chain.
  const auto is_short = [&](const PhaseGrid& grid) {
    return grid.taps * ceil_div(channels, most_chain) <= most_chain;
  };
  const auto has_padding = [&](const PhaseGrid& grid) {
    return grid.taps > 0 &&
           grid.tiled_share(correlation) * grid.visible_share(correlation, x_axis) < most_visible;
  };
  const std::vector<PhaseGrid> grids = list_phases(correlation);
  return correlation.padding_mode == PaddingMode::zeros && channels >= least_tap_channels &&
         std::ranges::all_of(grids, is_short) && std::ranges::any_of(grids, has_padding);
}

class Indirect final : public EstimatedAlgorithm {
 public:
  Indirect() : EstimatedAlgorithm(0) {}

  std::string_view name() const override { return "indirect"; }
  std::string version() const override { return version_with({"cpu/algorithms/indirect/"}); }

 private:
  BlockParts fusions() const override {
    return {.padding_mode = true, .scale = true, .wide_bias = true};
  }

  // That of the copies, where it takes just those.
  static std::optional<Problem> relaid(const Problem& problem) {
    if (refusal_of_indirect(problem).empty()) return std::nullopt;
    std::optional<Problem> inner = with_channels_last(problem);
    if (!inner) return std::nullopt;
    // Only `implicit_gemm` would take those sums otherwise, and that copies far more.
    const bool is_taken =
        needs_dots(*inner) || (repays_copies(problem) && !is_depthwise(Correlation(*inner)) &&
                               refusal_of_indirect(*inner).empty());
    return is_taken ? inner : std::nullopt;
  }

  Offer list_configs(const Problem& problem) const override {
    if (const auto inner = relaid(problem)) return list_configs(*inner);
    if (needs_dots(problem)) return {{{"lanes=inputs", {static_cast<std::int64_t>(Form::dots)}}}};
    if (std::string reason = refusal_of_indirect(problem); !reason.empty()) return refuse(reason);
    Offer offer{{Config{}}};
    const auto add = [&](const char* name, Form form) {
      offer.configs.push_back({name, {static_cast<std::int64_t>(form)}});
    };
    const Correlation correlation(problem);
    if (problem.dtype() == DType::bf16) return offer;
    if (is_depthwise(correlation)) {
      if (problem.pass() != Pass::backward_filter) add("streaming", Form::streaming);
      return offer;
    }
    if (suits_dots(correlation)) add("lanes=inputs", Form::dots);
    if (suits_single_taps(correlation)) add("by_tap", Form::by_tap);
    return offer;
  }

  PlanEstimate estimate(const Problem& problem, const Config& config) const override {
    if (const auto inner = relaid(problem))
      return estimate_relayout(problem, *inner, estimate(*inner, config));
    Correlation correlation(problem);
    correlation.merge_plain_axes();
    const int threads = threads_for(problem);
    const Form form = config.parameters.empty() ? Form::usual : Form(config.parameters.front());
    if (problem.pass() == Pass::backward_filter)
      return estimate_indirect_gradient(correlation, threads);
    if (is_depthwise(correlation)) return estimate_indirect_slide(correlation, threads, form);
    if (problem.dtype() == DType::bf16) return estimate_indirect_pairs(correlation, threads);
    return form == Form::dots ? estimate_indirect_dots(correlation, threads)
                              : estimate_indirect_product(correlation, threads, form);
  }
};

}  // namespace

bool is_depthwise(const Correlation& correlation) {
  const Parties& shapes = correlation.shapes;
  return shapes.image.size[channel_axis] == 1 && shapes.result.size[channel_axis] == 1;
}

bool joins_taps(const Correlation& correlation) {
  const Volume& image = correlation.shapes.image;
  const Index channels = image.size[channel_axis];
  const Index taps = correlation.shapes.filter.size[x_axis];
  // Taps that reach into the padding are copied, and there should be few of them.
  return correlation.padding_mode == PaddingMode::zeros &&
         correlation.along(x_axis).tap_step == 1 && image.stride[x_axis] == channels &&
         channels <= most_joined_channels && taps > 1 && taps * channels <= most_chain &&
         image.size[x_axis] >= 3 * taps;
}

bool has_plain_results(const Correlation& correlation) {
  const Epilogue& epilogue = correlation.epilogue;
  return correlation.shapes.result.size[channel_axis] % indirect_kernels().lanes == 0 &&
         epilogue.alpha == 1 && (epilogue.beta == 0 || epilogue.beta == 1);
}

Correlation in_pairs(Correlation correlation) {
  auto& [image, filter, result, bias] = correlation.shapes;
  const Axis paired = paired_axis(correlation);
  image.size[paired] /= 2;
  if (paired == group_axis) result.size[paired] /= 2;
  for (const Axis axis : outside_channels) {
    if (axis == paired) continue;
    image.stride[axis] /= 2;
    result.stride[axis] /= 2;
  }
  return correlation;
}

std::string refusal_of_indirect(const Problem& problem) {
  if (problem.dtype() != DType::f32 && problem.dtype() != DType::bf16)
    return "it takes f32 and bf16 only";
  const Correlation correlation(problem);
  if (const TensorDesc* scale = find_operand(problem, Operand::scale)) {
    if (problem.dtype() != DType::bf16 || *scale != TensorDesc::packed(DType::f32, scale->shape))
      return "it takes a scale only in bf16, and that packed in f32";
  }
  if (problem.dtype() == DType::bf16) {
    if (problem.pass() == Pass::backward_filter) return "it has backward-filter only in f32";
    if (!has_whole_pairs(correlation))
      return "in bf16, the channels must lie in whole pairs, and a bias be packed";
  }
  return is_depthwise(correlation) ? refusal_to_slide(correlation)
                                   : refusal_to_multiply(correlation);
}

PhaseGrid::PhaseGrid(const Correlation& correlation, Index number)
    : numbers(correlation.phase_numbers(number)) {
  results[outer_axis] = correlation.shapes.result.size[outer_axis];
  for (const Axis axis : spatial_axes) {
    const CorrelationAxis& along = correlation.along(axis);
    phases[axis] = along.phases[numbers[axis]];
    results[axis] = ceil_div(correlation.shapes.result.size[axis] - numbers[axis], along.period);
    taps *= phases[axis].taps;
  }
}

Coordinates PhaseGrid::place_of(Index pixel) const {
  Coordinates place{};
  for (const Axis axis : {x_axis, y_axis, z_axis}) {
    place[axis] = pixel % results[axis];
    pixel /= results[axis];
  }
  place[outer_axis] = pixel;
  return place;
}

Window PhaseGrid::filter_window(const Correlation& correlation) const {
  Window window;
  for (const Axis axis : spatial_axes) {
    window.first[axis] = phases[axis].first_tap;
    window.count[axis] = phases[axis].taps;
    window.step[axis] = correlation.along(axis).filter_step;
  }
  return window;
}

Index PhaseGrid::offset_in_filter(const Correlation& correlation, Index tap) const {
  Index offset = 0;
  for (const Axis axis : {x_axis, y_axis, z_axis}) {
    const Index at =
        phases[axis].first_tap + tap % phases[axis].taps * correlation.along(axis).filter_step;
    offset += at * correlation.shapes.filter.stride[axis];
    tap /= phases[axis].taps;
  }
  return offset;
}

std::vector<PhaseGrid> list_phases(const Correlation& correlation) {
  std::vector<PhaseGrid> grids;
  grids.reserve(correlation.phase_count());
  for (Index number = 0; number < correlation.phase_count(); ++number)
    grids.emplace_back(correlation, number);
  return grids;
}

const float* PixelLister::image_row(const Coordinates& place, Index tap_z, Index tap_y) const {
  const Volume& image = parties.image;
  Index offset = place[outer_axis] * image.stride[outer_axis] + group * image.stride[group_axis];
  for (const auto& [axis, tap] : {std::pair(z_axis, tap_z), std::pair(y_axis, tap_y)}) {
    const CorrelationAxis& along = correlation.along(axis);
    const Index at = padded_source(
        correlation.padding_mode,
        grid.phases[axis].start + place[axis] * along.image_step + tap * along.tap_step,
        image.size[axis]);
    if (at < 0 || at >= image.size[axis]) return nullptr;
    offset += (axis == y_axis && rings.image > 0 ? at % rings.image : at) * image.stride[axis];
  }
  return image.data.as<const float>() + offset;
}

void PixelLister::list_inputs(const float* row, Index first, Index step,
                              std::span<const float*> table) const {
  const Index size = row == nullptr ? 0 : parties.image.size[x_axis];
  const Index stride = parties.image.stride[x_axis];
  Index begin = 0;
  Index end = std::ssize(table);
  const auto list_padding = [&](Index at) {
    const Index source = padded_source(correlation.padding_mode, first + at * step, size);
    table[at] = source >= 0 && source < size ? row + source * stride : zeros;
  };
  while (begin < end && first + begin * step < 0) list_padding(begin++);
  while (begin < end && first + (end - 1) * step >= size) list_padding(--end);
  for (Index at = begin; at < end; ++at) table[at] = row + (first + at * step) * stride;
}

void PixelLister::list_outputs(const Coordinates& place, std::span<float*> table) const {
  const Volume& result = parties.result;
  Index offset = place[outer_axis] * result.stride[outer_axis] + group * result.stride[group_axis];
  for (const Axis axis : spatial_axes) {
    const Index at = place[axis] * correlation.along(axis).period + grid.numbers[axis];
    offset += (axis == y_axis && rings.result > 0 ? at % rings.result : at) * result.stride[axis];
  }
  float* const first = result.data.as<float>() + offset;
  const Index period = correlation.along(x_axis).period;
  const Index stride = result.stride[x_axis];
  for (Index at = 0; at < std::ssize(table); ++at) table[at] = first + at * period * stride;
}

std::unique_ptr<const Algorithm> make_indirect() { return std::make_unique<Indirect>(); }

}  // namespace faltung::cpu
