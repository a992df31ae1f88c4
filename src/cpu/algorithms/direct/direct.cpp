// Direct convolution from tiles with a halo. Its configs say what the lanes of a vector run along.
#include "cpu/algorithms/direct/direct.hpp"

#include <fmt/core.h>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {
namespace {

// With more channels in a group than this, they fill the lanes well enough themselves.
constexpr Index most_narrow_channels = 15;
// Lanes along the pixels load each phase of the stride apart.
constexpr Index most_pixel_step = 8;

enum Parameter : std::uint8_t { lanes_at, is_wide_at, from_dy_at, room_at };

Config config_of(const char* name, Lanes lanes, bool is_wide, bool from_dy, Index room = 1) {
  return {name, {static_cast<std::int64_t>(lanes), is_wide ? 1 : 0, from_dy ? 1 : 0, room}};
}

class Direct final : public EstimatedAlgorithm {
 public:
  using EstimatedAlgorithm::EstimatedAlgorithm;

  std::string_view name() const override { return "direct"; }
  std::string version() const override { return version_with({"cpu/algorithms/direct/"}); }

 private:
  Offer list_configs(const Problem& problem) const override {
    const bool is_strict = problem.dtype() == DType::f32 && !problem.options().math.allow_tf32;
    if (const double terms = count_terms(problem);
        is_strict && problem.pass() != Pass::backward_filter && terms > most_chain * most_chain) {
      return refuse(fmt::format("a result sums {:.0f} terms, more than {} in f32", terms,
                                most_chain * most_chain));
    }
    const Correlation correlation(problem);
    const bool from_dy = correlation.from_dy;
    const Volume& image = correlation.shapes.image;
    const Volume& result = correlation.shapes.result;
    const Index channels = result.size[channel_axis];
    Offer offer;
    // With less than this, nearly all lanes along the channels would be idle.
    if (channels > 2 || result.size[group_axis] == 1) {
      offer.configs.push_back(config_of("lanes=channels", Lanes::channels, true, from_dy));
    }
    if (result.size[group_axis] > 1 && channels <= most_narrow_channels) {
      offer.configs.push_back(config_of("lanes=groups", Lanes::groups, false, from_dy));
      if (std::abs(image.stride[group_axis]) < std::abs(image.stride[x_axis])) {
        offer.configs.push_back(config_of("lanes=groups,wide", Lanes::groups, true, from_dy));
        offer.configs.push_back(
            config_of("lanes=groups,wide,large", Lanes::groups, true, from_dy, large_tile_factor));
      }
    }
    const Index step = correlation.along(x_axis).image_step;
    if (problem.pass() != Pass::backward_filter) {
      const bool is_planar = result.stride[x_axis] == 1;
      const Index narrowest = step == 1 ? channels : channels * result.size[group_axis];
      if (step <= most_pixel_step && (is_planar || narrowest <= most_narrow_channels)) {
        offer.configs.push_back(config_of("lanes=pixels", Lanes::pixels, true, from_dy));
      }
      return offer;
    }
    if (step <= most_pixel_step && channels <= most_narrow_channels)
      offer.configs.push_back(config_of("lanes=pixels", Lanes::pixels, true, false));
    // It pads dy with zeros, and sums in another order when a NaN in x could meet them.
    if (problem.options().math.allow_transforms &&
        std::ranges::max(problem.options().stride) == 1 && image.size[channel_axis] > channels) {
      offer.configs.push_back(config_of("lanes=inputs", Lanes::channels, true, true));
    }
    return offer;
  }

  PlanEstimate estimate(const Problem& problem, const Config& config) const override {
    Correlation correlation(problem, config.parameters.at(from_dy_at) != 0);
    correlation.merge_plain_axes();
    const Toolkit tools(problem.dtype(), static_cast<Lanes>(config.parameters.at(lanes_at)),
                        cache_bytes() * double(config.parameters.at(room_at)));
    const Index most_groups = tools.most_groups(config.parameters.at(is_wide_at) != 0);
    const DirectRecipe recipe{std::move(correlation), tools, most_groups, threads_for(problem)};
    return problem.pass() == Pass::backward_filter ? estimate_direct_gradient(recipe)
                                                   : estimate_direct_sweep(recipe);
  }
};

}  // namespace

std::unique_ptr<const Algorithm> make_direct(double cache_bytes) {
  return std::make_unique<Direct>(cache_bytes);
}

}  // namespace faltung::cpu
