// The host side of kernels/depthwise.cuh: forward and backward-data, channels last.
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "algorithm/preparing_plan.hpp"
#include "cuda/algorithms/algorithms.hpp"
#include "cuda/algorithms/depthwise_tiling.hpp"
#include "cuda/kernels/arguments.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// Each costs a compilation of up to a second or two.
constexpr std::size_t most_offered_packed = 6;
constexpr std::size_t most_offered_in_place = 2;
// A thread that reads the filter in place holds all its weights in registers.
constexpr Index most_weights_in_place = 50;
constexpr int filter_threads = 256;
// Positions are ints in the kernel, and sums of a few of them must not overflow.
constexpr Index most_position = Index{1} << 28;

bool fits_int_positions(const Geometry& g) {
  const auto fits = [](const SpatialAxis& a) {
    return std::max({a.in, a.out, a.taps, a.stride * 64, a.dilation, std::abs(a.pad)}) <
               most_position &&
           std::max(a.out * a.stride, a.taps * a.dilation) < most_position;
  };
  const double weights = double(g.groups + 128) * double(g.axes[0].taps) * double(g.axes[1].taps) *
                         double(g.axes[2].taps);
  return std::ranges::all_of(g.axes, fits) && weights < double(most_position) &&
         std::max(std::abs(g.x.space[2]), std::abs(g.y.space[2])) < most_position;
}

// The filter in the order in which the kernel meets its taps.
DepthwiseFilterArguments filter_of(const Problem& problem, Index vector) {
  const Geometry g = geometry_of(problem);
  DepthwiseFilterArguments filter{nullptr,    nullptr, int(g.groups), int(vector), {},
                                  g.w_origin, g.w};
  for (int axis = 0; axis < 3; ++axis) {
    filter.taps[axis] = int(g.axes[axis].taps);
    if (problem.pass() == Pass::forward) continue;
    filter.origin += (g.axes[axis].taps - 1) * filter.strides.space[axis];
    filter.strides.space[axis] *= -1;
  }
  return filter;
}

Index count_taps(const DepthwiseFilterArguments& filter) {
  return Index{filter.taps[0]} * filter.taps[1] * filter.taps[2];
}

// In place saves a launch, which is most of a small layer's time, but its loads do not coalesce.
std::optional<DepthwiseWeights> weights_in_place(const Problem& problem,
                                                 const DepthwiseTiling& tiling) {
  const DepthwiseFilterArguments filter = filter_of(problem, tiling.vector);
  const Index taps = count_taps(filter);
  const bool is_reversed = filter.origin != 0;
  bool fits = taps * tiling.vector <= most_weights_in_place &&
              problem.w().alignment % (tiling.vector * Index(size_of(problem.dtype()))) == 0 &&
              (filter.channels == 1 || filter.strides.outer == taps) &&
              filter.origin == (is_reversed ? taps - 1 : 0);
  Index step = is_reversed ? -1 : 1;
  for (int axis = 2; axis >= 0; step *= filter.taps[axis--]) {
    fits = fits && tiling.axes[axis].block == filter.taps[axis] &&
           (filter.taps[axis] == 1 || filter.strides.space[axis] == step);
  }
  if (!fits) return std::nullopt;
  return is_reversed ? DepthwiseWeights::in_place_reversed : DepthwiseWeights::in_place;
}

Config config_of(const DepthwiseTiling& tiling, DepthwiseWeights weights, double likely_seconds) {
  const auto& [depth, height, width] = tiling.axes;
  return {fmt::format("channels={},tile={}x{},taps={}x{}{}", tiling.vector, height.tile, width.tile,
                      height.block, width.block,
                      weights == DepthwiseWeights::packed ? "" : ",in_place"),
          {tiling.vector, height.tile, height.block, width.tile, width.block,
           tiling.resident_blocks, static_cast<Index>(weights)},
          likely_seconds};
}

DepthwiseWeights weights_of(const Config& config) {
  return static_cast<DepthwiseWeights>(config.parameters.at(6));
}

DepthwiseTiling tiling_of(const Config& config) {
  const auto& values = config.parameters;
  return {values.at(0),
          {{{}, {values.at(1), values.at(2)}, {values.at(3), values.at(4)}}},
          values.at(5)};
}

KernelSpec kernel_for(const Problem& problem, const DepthwiseShape& shape,
                      const DepthwiseTiling& tiling, DepthwiseWeights weights) {
  std::string axes;
  for (int axis = 0; axis < 3; ++axis) {
    const DepthwiseAxis& a = shape.axes[axis];
    axes += fmt::format("AxisShape<{}, {}, {}, {}, {}, {}>, ", a.stride, a.upsample, a.dilation,
                        a.taps, tiling.axes[axis].block, tiling.axes[axis].tile);
  }
  return {"depthwise.cuh",
          fmt::format("depthwise<{}, {}, {}{}, {}, {}>", device_type(problem.dtype()),
                      tiling.vector, axes, problem.options().beta != 0,
                      static_cast<int>(problem.options().activation), static_cast<int>(weights)),
          "DepthwiseArguments", depthwise_threads, static_cast<int>(tiling.resident_blocks)};
}

class DepthwisePlan final : public PreparingPlan {
 public:
  DepthwisePlan(Gpu& gpu, const Problem& problem, const DepthwiseTiling& tiling,
                DepthwiseWeights weights)
      : is_forward_(problem.pass() == Pass::forward), filter_(filter_of(problem, tiling.vector)) {
    const Geometry g = geometry_of(problem);
    const DepthwiseShape shape = depthwise_shape_of(problem);
    arguments_.threads = static_cast<unsigned>(count_threads(shape, tiling));
    arguments_.channel_vectors = static_cast<unsigned>(shape.channels / tiling.vector);
    arguments_.in_strides = is_forward_ ? g.x : g.y;
    arguments_.out_strides = is_forward_ ? g.y : g.x;
    arguments_.bias_stride = g.bias_stride;
    arguments_.epilogue = epilogue_of(problem);
    for (int axis = 0; axis < 3; ++axis) {
      const DepthwiseAxis& a = shape.axes[axis];
      arguments_.axes[axis] = {int(a.in), int(a.out), int(a.pad),
                               int(first_output(a, tiling.axes[axis])),
                               unsigned(count_tiles(a, tiling.axes[axis]))};
    }
    convolve_ = gpu.load(kernel_for(problem, shape, tiling, weights));
    if (weights != DepthwiseWeights::packed) return;
    const Index taps = count_taps(filter_);
    filter_blocks_ = ceil_div<Index>(shape.channels * taps, filter_threads);
    workspace_bytes_ = round_up(shape.channels, vectors_per_filter_group * tiling.vector) * taps *
                       std::max<Index>(shape.element_bytes, sizeof(float));
    pack_filter_ = gpu.load({"depthwise.cuh",
                             fmt::format("depthwise_filter<{}>", device_type(problem.dtype())),
                             "DepthwiseFilterArguments", filter_threads});
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  std::size_t prepared_bytes() const override { return workspace_bytes_; }

  void prepare(const void* w, void* prepared, void* /*workspace*/, Stream stream) const override {
    DepthwiseFilterArguments filter = filter_;
    filter.w = w;
    filter.packed = prepared;
    pack_filter_(filter_blocks_, &filter, stream);
  }

  void run_prepared(const Tensors& tensors, void* /*workspace*/, Stream stream) const override {
    DepthwiseArguments arguments = arguments_;
    arguments.in = is_forward_ ? tensors.x : tensors.dy;
    arguments.filter = tensors.w;
    arguments.bias = tensors.bias;
    arguments.out = tensors.out;
    convolve_(ceil_div<Index>(arguments.threads, depthwise_threads), &arguments, stream);
  }

 private:
  bool is_forward_;
  DepthwiseArguments arguments_{};
  DepthwiseFilterArguments filter_;
  Index filter_blocks_ = 0;
  std::size_t workspace_bytes_ = 0;
  Kernel convolve_;
  Kernel pack_filter_;
};

class Depthwise final : public Algorithm {
 public:
  explicit Depthwise(Gpu& gpu) : gpu_(gpu) {}

  std::string_view name() const override { return "depthwise"; }

  Offer offer(const Problem& problem) const override {
    Offer offer = offer_all(problem);
    std::size_t packed = 0;
    std::size_t in_place = 0;
    std::vector<Config> best;
    for (Config& config : offer.configs) {
      const bool has_room = weights_of(config) == DepthwiseWeights::packed
                                ? packed++ < most_offered_packed
                                : in_place++ < most_offered_in_place;
      if (has_room) best.push_back(std::move(config));
    }
    offer.configs = std::move(best);
    return offer;
  }

  std::optional<Config> find_config(const Problem& problem, std::string_view name) const override {
    return take_config(offer_all(problem), name);
  }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& /*parts*/) const override {
    return std::make_shared<DepthwisePlan>(gpu_, problem, tiling_of(config), weights_of(config));
  }

 private:
  Offer offer_all(const Problem& problem) const {
    if (problem.pass() != Pass::forward && problem.pass() != Pass::backward_data) {
      return refuse("it has only the forward and backward-data passes");
    }
    if (is_empty(problem)) return refuse("the problem is empty");
    const Geometry g = geometry_of(problem);
    if (g.in_channels != 1 || g.out_channels != 1) {
      return refuse("a group has more than one input or output channel");
    }
    if (g.groups > 1 && (g.x.channel != 1 || g.y.channel != 1)) {
      return refuse("the channels are not contiguous in memory");
    }
    Offer offer = refuse("the problem is too large for 32-bit positions");
    if (!fits_int_positions(g)) return offer;
    const Rates rates = rates_of(gpu_.multiprocessors());
    const double floor = floor_seconds(problem, rates, rates.plain_flops);
    double handicap = 1;
    for (const auto& tiling : rank_tilings(depthwise_shape_of(problem), gpu_.multiprocessors())) {
      offer.configs.push_back(config_of(tiling, DepthwiseWeights::packed,
                                        handicap * (2 * launch_seconds + 1.5 * floor)));
      if (const auto weights = weights_in_place(problem, tiling))
        offer.configs.push_back(
            config_of(tiling, *weights, handicap * (launch_seconds + 2 * floor)));
      handicap *= 1.01;
    }
    std::ranges::stable_sort(offer.configs, {}, &Config::likely_seconds);
    return offer;
  }

  Gpu& gpu_;
};

}  // namespace

std::unique_ptr<const Algorithm> make_depthwise(Gpu& gpu) {
  return std::make_unique<Depthwise>(gpu);
}

}  // namespace faltung::cuda
