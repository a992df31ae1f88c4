#include "cuda/algorithms/stacked/stacked.hpp"

#include <algorithm>

namespace faltung::cuda {
namespace {

constexpr int least_stacked_inputs = 16;
constexpr int least_stacked_outputs = 8;
// With more, `dense` fills its products, and the weights outgrow shared memory.
constexpr int most_stacked_channels = 128;
constexpr int most_stacked_taps = 125;

FamilyOffer stacked_for(const Problem& problem, const GpuLimits& limits) {
  CorrelationOffer offered = offer_correlation(problem);
  auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  if (limits.architecture != 90) return "it needs the tensor cores of sm_90";
  if (std::string reason = tensor_core_refusal(*c, limits); !reason.empty()) return reason;
  if (c->groups > 1 || c->fan_in < least_stacked_inputs || c->fan_out < least_stacked_outputs ||
      std::max(c->fan_in, c->fan_out) > most_stacked_channels) {
    return fmt::format("it takes one group, of {} to {} channels", least_stacked_inputs,
                       most_stacked_channels);
  }
  const auto skips = [](const Window& window) { return window.stride * window.upsample > 1; };
  const Window& stacked = c->axes.at(stacked_axis_of(*c));
  if (std::ranges::any_of(c->axes, skips) || stacked.taps == 1 || stacked.dilation > 1)
    return "it needs stride 1, and undilated taps along the depth or the height";
  if (c->taps() > most_stacked_taps)
    return fmt::format("it takes up to {} taps", most_stacked_taps);
  if (c->is_gradient()) return stacked_gradient(problem, *c, limits);
  return stacked_sweep(*c, limits);
}

}  // namespace

Correlation within_a_plane(Correlation c) {
  const int axis = stacked_axis_of(c);
  c.axes.at(axis).taps = 1;
  c.pads.at(axis) = 0;
  return c;
}

std::unique_ptr<const Algorithm> make_stacked(Gpu& gpu) {
  const std::initializer_list<std::string_view> uses{"cuda/algorithms/dense/"};
  return std::make_unique<RankedAlgorithm>(gpu, "stacked", stacked_for, staged_parts, uses);
}

}  // namespace faltung::cuda
