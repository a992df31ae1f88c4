// The host side of kernels/depthwise.cuh: forward and backward-data, channels last.
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/algorithms/depthwise_tiling.hpp"
#include "cuda/kernels/arguments.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// Each costs a compilation of up to a second or two.
constexpr std::size_t most_offered = 6;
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

Config config_of(const DepthwiseTiling& tiling) {
  const auto& [depth, height, width] = tiling.axes;
  return {
      fmt::format("channels={},tile={}x{},taps={}x{}", tiling.vector, height.tile, width.tile,
                  height.block, width.block),
      {tiling.vector, height.tile, height.block, width.tile, width.block, tiling.resident_blocks}};
}

DepthwiseTiling tiling_of(const Config& config) {
  const auto& values = config.parameters;
  return {values.at(0),
          {{{}, {values.at(1), values.at(2)}, {values.at(3), values.at(4)}}},
          values.at(5)};
}

KernelSpec kernel_for(const Problem& problem, const DepthwiseShape& shape,
                      const DepthwiseTiling& tiling) {
  std::string axes;
  for (int axis = 0; axis < 3; ++axis) {
    const DepthwiseAxis& a = shape.axes[axis];
    axes += fmt::format("AxisShape<{}, {}, {}, {}, {}, {}>, ", a.stride, a.upsample, a.dilation,
                        a.taps, tiling.axes[axis].block, tiling.axes[axis].tile);
  }
  return {
      "depthwise.cuh",
      fmt::format("depthwise<{}, {}, {}{}, {}>", device_type(problem.dtype()), tiling.vector, axes,
                  problem.options().beta != 0, static_cast<int>(problem.options().activation)),
      "DepthwiseArguments", depthwise_threads, static_cast<int>(tiling.resident_blocks)};
}

class DepthwisePlan final : public Executable {
 public:
  DepthwisePlan(Gpu& gpu, const Problem& problem, const DepthwiseTiling& tiling)
      : is_forward_(problem.pass() == Pass::forward) {
    const Geometry g = geometry_of(problem);
    const DepthwiseShape shape = depthwise_shape_of(problem);
    arguments_.threads = static_cast<unsigned>(count_threads(shape, tiling));
    arguments_.channel_vectors = static_cast<unsigned>(shape.channels / tiling.vector);
    arguments_.in_strides = is_forward_ ? g.x : g.y;
    arguments_.out_strides = is_forward_ ? g.y : g.x;
    arguments_.bias_stride = g.bias_stride;
    arguments_.epilogue = epilogue_of(problem);
    filter_ = {nullptr, nullptr, int(shape.channels), int(tiling.vector), {}, g.w_origin, g.w};
    Index taps = 1;
    for (int axis = 0; axis < 3; ++axis) {
      const DepthwiseAxis& a = shape.axes[axis];
      arguments_.axes[axis] = {int(a.in), int(a.out), int(a.pad),
                               int(first_output(a, tiling.axes[axis])),
                               unsigned(count_tiles(a, tiling.axes[axis]))};
      filter_.taps[axis] = int(a.taps);
      taps *= a.taps;
      if (!is_forward_) {
        filter_.origin += (a.taps - 1) * filter_.strides.space[axis];
        filter_.strides.space[axis] *= -1;
      }
    }
    filter_blocks_ = ceil_div<Index>(shape.channels * taps, filter_threads);
    workspace_bytes_ = round_up(shape.channels, vectors_per_filter_group * tiling.vector) * taps *
                       std::max<Index>(shape.element_bytes, sizeof(float));
    convolve_ = gpu.load(kernel_for(problem, shape, tiling));
    pack_filter_ = gpu.load({"depthwise.cuh",
                             fmt::format("depthwise_filter<{}>", device_type(problem.dtype())),
                             "DepthwiseFilterArguments", filter_threads});
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    DepthwiseFilterArguments filter = filter_;
    filter.w = tensors.w;
    filter.packed = workspace;
    pack_filter_(filter_blocks_, &filter, stream);
    DepthwiseArguments arguments = arguments_;
    arguments.in = is_forward_ ? tensors.x : tensors.dy;
    arguments.packed_filter = workspace;
    arguments.bias = tensors.bias;
    arguments.out = tensors.out;
    convolve_(ceil_div<Index>(arguments.threads, depthwise_threads), &arguments, stream);
  }

 private:
  bool is_forward_;
  DepthwiseArguments arguments_{};
  DepthwiseFilterArguments filter_{};
  Index filter_blocks_;
  std::size_t workspace_bytes_;
  Kernel convolve_;
  Kernel pack_filter_;
};

class Depthwise final : public Algorithm {
 public:
  explicit Depthwise(Gpu& gpu) : gpu_(gpu) {}

  std::string_view name() const override { return "depthwise"; }

  Offer offer(const Problem& problem) const override {
    Offer offer = offer_all(problem);
    offer.configs.resize(std::min(offer.configs.size(), most_offered));
    return offer;
  }

  std::optional<Config> find_config(const Problem& problem, std::string_view name) const override {
    return take_config(offer_all(problem), name);
  }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& /*parts*/) const override {
    return std::make_shared<DepthwisePlan>(gpu_, problem, tiling_of(config));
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
    double likely = 2 * launch_seconds + 1.5 * floor_seconds(problem, rates, rates.plain_flops);
    for (const auto& tiling : rank_tilings(depthwise_shape_of(problem), gpu_.multiprocessors())) {
      offer.configs.emplace_back(config_of(tiling)).likely_seconds = likely;
      likely *= 1.01;
    }
    return offer;
  }

  Gpu& gpu_;
};

}  // namespace

std::unique_ptr<const Algorithm> make_depthwise(Gpu& gpu) {
  return std::make_unique<Depthwise>(gpu);
}

}  // namespace faltung::cuda
