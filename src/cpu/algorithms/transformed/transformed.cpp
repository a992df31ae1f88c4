// Winograd and the FFT. They differ only in their transforms and in the tiles that they offer.
#include <fmt/core.h>

#include <cmath>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/algorithms/transformed/tiler.hpp"
#include "cpu/kernels/roots.hpp"

namespace faltung::cpu {
namespace {

// With less than these, the transforms cost more than they save.
constexpr Index least_winograd_channels = 8;
constexpr Index least_fourier_taps = 7;
constexpr Index most_fourier_values = 1 << 20;
// Up to this many tiles, a task's own transform of the filter may cost less than a shared one.
constexpr Index most_tiles_for_own_filter = 512;

class Transformed : public EstimatedAlgorithm {
 public:
  using EstimatedAlgorithm::EstimatedAlgorithm;

 protected:
  /// Without its kernels.
  virtual Transform transform_for(const Correlation& correlation, Index tile) const = 0;
  virtual TransformKernels kernels_for(DType arithmetic) const = 0;
  virtual Lanes lanes_for(const Correlation& /*correlation*/) const { return Lanes::channels; }

  void add_configs(Offer& offer, const Problem& problem, const std::string& name,
                   Index tile) const {
    offer.configs.push_back({name, {tile, 1}});
    if (problem.pass() != Pass::backward_filter &&
        Tiler(recipe_for(problem, tile)).tile_count() <= most_tiles_for_own_filter) {
      offer.configs.push_back({name + ",fused", {tile, 0}});
    }
  }

 private:
  TransformRecipe recipe_for(const Problem& problem, Index tile) const {
    const Correlation correlation(problem);
    const Lanes lanes = lanes_for(correlation);
    const DType arithmetic = is_narrow(correlation, lanes) ? DType::f64 : problem.dtype();
    Transform transform = transform_for(correlation, tile);
    transform.kernels = kernels_for(arithmetic);
    return {problem, correlation, Toolkit(problem.dtype(), arithmetic, lanes, cache_bytes()),
            transform, threads_for(problem)};
  }

  // Their guards hand outputs to any of the other algorithms.
  std::string version() const final { return version_with({"cpu/algorithms/"}); }

  PlanEstimate estimate(const Problem& problem, const Config& config) const final {
    const TransformRecipe recipe = recipe_for(problem, config.parameters.at(0));
    return problem.pass() == Pass::backward_filter
               ? estimate_transformed_gradient(recipe)
               : estimate_transformed_sweep(recipe, config.parameters.at(1) != 0);
  }
};

class Winograd final : public Transformed {
 public:
  using Transformed::Transformed;

  std::string_view name() const override { return "winograd"; }

 private:
  Offer list_configs(const Problem& problem) const override {
    if (std::string reason = refusal_to_transform(problem); !reason.empty()) return refuse(reason);
    const Coordinates filter = Correlation(problem).shapes.filter.size;
    if (filter[x_axis] != 3 || (filter[y_axis] != 3 && filter[y_axis] != 1)) {
      return refuse("the filter's last two axes are not 3x3 or 1x3");
    }
    if (std::min(filter[outer_axis], filter[channel_axis]) < least_winograd_channels) {
      return refuse(fmt::format("a group has fewer than {} channels", least_winograd_channels));
    }
    Offer offer;
    for (const Index tile : {4, 3, 2})
      add_configs(offer, problem, fmt::format("tile={}", tile), tile);
    return offer;
  }

  TransformKernels kernels_for(DType arithmetic) const override {
    return winograd_kernels(arithmetic);
  }

  Transform transform_for(const Correlation& correlation, Index tile) const override {
    const bool is_flat = correlation.shapes.filter.size[y_axis] == 1;
    const Index height = is_flat ? 1 : tile + 2;
    const Index points = height * (tile + 2);
    return {{},     {height, tile + 2},   {is_flat ? 1 : tile, tile},
            points, 3.0 * double(points), false};
  }
};

class Fft final : public Transformed {
 public:
  using Transformed::Transformed;

  std::string_view name() const override { return "fft"; }

 private:
  struct Tile {
    Index size;
    Index results;
  };

  // About `spans` times as long as the filter, and evened out over the image.
  static Tile tile_on(const Correlation& correlation, Axis axis, Index spans) {
    const CorrelationAxis& along = correlation.along(axis);
    const Phase& phase = along.phases[0];
    const Index smallest = axis == x_axis ? 2 : 1;
    if (phase.taps == 1 && axis == y_axis) return {1, 1};
    const Index spacing = phase.taps == 1 ? 1 : along.tap_step;
    const Index results = ceil_div(correlation.shapes.result.size[axis], spacing);
    const Index tiles = ceil_div(results, (spans - 1) * phase.taps);
    const Index length = ceil_div(results, tiles) + phase.taps - 1;
    if (tiles > 1 || spacing > 1) {
      const Index size = smooth_size(length, smallest);
      return {size, std::min(results, size - phase.taps + 1)};
    }
    // In a single tile, the zeros before the image wrap around to serve as those after it.
    const Index zeros_after = phase.start + length - correlation.shapes.image.size[axis];
    const Index shared = std::clamp<Index>(std::min(-phase.start, zeros_after), 0,
                                           std::min(phase.taps, results) - 1);
    return {smooth_size(length - shared, smallest), results};
  }

  Offer list_configs(const Problem& problem) const override {
    if (std::string reason = refusal_to_transform(problem); !reason.empty()) return refuse(reason);
    const Correlation correlation(problem);
    const Index taps =
        correlation.shapes.filter.size[y_axis] * correlation.shapes.filter.size[x_axis];
    if (taps > most_fourier_values) return refuse("the filter is too large");
    if (std::max(correlation.shapes.filter.size[y_axis], correlation.shapes.filter.size[x_axis]) <
        least_fourier_taps) {
      return refuse(fmt::format("the filter is shorter than {} taps", least_fourier_taps));
    }
    Offer offer;
    std::array<Index, 2> last_sizes{};
    for (const Index spans : {2, 4, 8}) {
      const std::array sizes = transform_for(correlation, spans).sizes;
      if (sizes != last_sizes) add_configs(offer, problem, fmt::format("spans={}", spans), spans);
      last_sizes = sizes;
    }
    return offer;
  }

  Lanes lanes_for(const Correlation& correlation) const override {
    const Coordinates& size = correlation.shapes.result.size;
    return size[channel_axis] < 8 && size[group_axis] > size[channel_axis] ? Lanes::groups
                                                                           : Lanes::channels;
  }

  TransformKernels kernels_for(DType arithmetic) const override { return fft_kernels(arithmetic); }

  Transform transform_for(const Correlation& correlation, Index spans) const override {
    const Tile height = tile_on(correlation, y_axis, spans);
    const Tile width = tile_on(correlation, x_axis, spans);
    const Index values = height.size * width.size;
    return {{},
            {height.size, width.size},
            {height.results, width.results},
            values / 2 * 3,
            double(values) * (4 + std::log2(double(values))),
            true};
  }
};

}  // namespace

std::unique_ptr<const Algorithm> make_winograd(double cache_bytes) {
  return std::make_unique<Winograd>(cache_bytes);
}
std::unique_ptr<const Algorithm> make_fft(double cache_bytes) {
  return std::make_unique<Fft>(cache_bytes);
}

}  // namespace faltung::cpu
