// The host side of dots.cuh. In a filter's gradient, dy is the filter and x's channels the images.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "cuda/algorithms/dots/arguments.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// With fewer, a tiled kernel can unroll the window.
constexpr double least_dot_terms = 256;
// With more, a tiled product loads far less.
constexpr int most_dot_outputs = 16;
constexpr int most_dot_block = 4;
// Of additions in a row, where the result is rounded to a half type.
constexpr int most_half_chain = 2048;
// Its square must fit 32 bits.
constexpr int most_dot_upsample = 1 << 15;

void upsample(DotAxis& axis, int factor) {
  const int common = std::gcd(int(axis.dilation.value), factor);
  const int tap_step = factor / common;
  axis.size *= factor;
  axis.upsample = divisor_of(factor);
  axis.tap_step = divisor_of(tap_step);
  axis.image_step = int(axis.dilation.value) / common;
  while (Index{axis.turn} * axis.image_step % tap_step != 1 % tap_step) ++axis.turn;
}

DotArguments arguments_of_sweep(const Correlation& c) {
  const Image& in = c.in.image;
  const Image& out = c.out.image;
  const Filter& filter = c.filter;
  DotArguments arguments{};
  for (int at = 0; at < 3; ++at) {
    const Window& window = c.axes.at(at);
    arguments.positions[at] = divisor_of(out.space[at]);
    arguments.axes[at] = {at,
                          window.taps,
                          in.space[at],
                          window.stride,
                          divisor_of(window.dilation),
                          c.pads.at(at),
                          in.strides.space[at],
                          filter.strides.space[at],
                          out.strides.space[at]};
    upsample(arguments.axes[at], window.upsample);
  }
  arguments.axes[3] = {0, c.fan_in, c.fan_in, 0, {}, 0, in.strides.channel, filter.strides.channel,
                       0};
  arguments.images = {
      nullptr, 0, c.fan_in * in.strides.channel, in.strides.outer, out.strides.outer, in.batch, {}};
  arguments.filters = {nullptr,
                       filter.origin,
                       filter.group_stride,
                       filter.strides.outer,
                       out.strides.channel,
                       c.fan_out,
                       {}};
  arguments.out_group_stride = c.fan_out * out.strides.channel;
  return arguments;
}

DotArguments arguments_of_gradient(const Correlation& c) {
  const Image& x = c.in.image;
  const Image& dy = c.out.image;
  const Filter& dw = c.filter;
  DotArguments arguments{};
  for (int at = 0; at < 3; ++at) {
    const Window& window = c.axes.at(at);
    arguments.positions[at] = divisor_of(window.taps);
    arguments.axes[at] = {at,
                          dy.space[at],
                          x.space[at],
                          window.dilation,
                          divisor_of(window.stride),
                          c.pads.at(at),
                          x.strides.space[at],
                          dy.strides.space[at],
                          dw.strides.space[at]};
    upsample(arguments.axes[at], 1);
  }
  arguments.axes[3] = {0, x.batch, x.batch, 0, {}, 0, x.strides.outer, dy.strides.outer, 0};
  arguments.images = {
      nullptr,  0, c.fan_in * x.strides.channel, x.strides.channel, dw.strides.channel,
      c.fan_in, {}};
  arguments.filters = {
      nullptr,   0, c.fan_out * dy.strides.channel, dy.strides.channel, dw.strides.outer,
      c.fan_out, {}};
  arguments.out_origin = dw.origin;
  arguments.out_group_stride = dw.group_stride;
  return arguments;
}

// Inside the image, from a sample of the outputs.
double mean_taps(const DotArguments& arguments, const DotAxis& axis) {
  constexpr Index samples = 16;
  const Index outputs = arguments.positions[axis.position].value;
  double sum = 0;
  for (Index sample = 0; sample < samples; ++sample) {
    const Index start = (2 * sample + 1) * outputs / (2 * samples) * axis.stride - axis.pad;
    const auto before = [&](Index place) {
      return std::min<Index>(
          ceil_div<Index>(std::max<Index>(place - start, 0), axis.dilation.value), axis.taps);
    };
    sum += double(before(axis.size) - before(0));
  }
  return sum / samples / axis.upsample.value;
}

double most_taps(const DotAxis& axis) {
  return double(std::min(ceil_div<Index>(axis.taps, axis.tap_step.value),
                         ceil_div<Index>(axis.size / axis.upsample.value, axis.image_step)));
}

struct DotLayout {
  int images;
  int filters;
  DotArguments arguments;
  CostEstimate estimate;
};

class DotPlan final : public Executable {
 public:
  DotPlan(Gpu& gpu, const Correlation& c, const DotLayout& layout)
      : pass_(c.pass),
        arguments_(layout.arguments),
        blocks_(static_cast<Index>(layout.estimate.blocks)),
        kernel_(gpu.load(
            {"algorithms/dots/dots.cuh",
             fmt::format("dots<{}, {}, {}>", device_type(c.dtype), layout.images, layout.filters),
             "DotArguments", dot_threads, 2})) {}

  void run(const Tensors& tensors, void* /*workspace*/, Stream stream) const override {
    DotArguments arguments = arguments_;
    arguments.images.data = pass_ == Pass::backward_data ? tensors.dy : tensors.x;
    arguments.filters.data = pass_ == Pass::backward_filter ? tensors.dy : tensors.w;
    arguments.bias = tensors.bias;
    arguments.out = tensors.out;
    kernel_(blocks_, &arguments, stream);
  }

 private:
  Pass pass_;
  DotArguments arguments_;
  Index blocks_;
  Kernel kernel_;
};

struct DotParams {
  /// Along which the lanes run. The fourth is that of the channels, or in a gradient of the batch.
  int axis;
  int threads;
  int lanes;
};

class Dots final : public KernelFamilyOf<DotParams, DotLayout> {
 public:
  Dots(Correlation c, const DotArguments& arguments) : c_(std::move(c)), arguments_(arguments) {}

  Naming naming() const override { return {"axis={},threads={},lanes={}"}; }
  bool has_kernels_per_config() const override { return false; }

  std::vector<DotParams> configs() const override {
    std::vector<DotParams> all;
    for (int axis = 1; axis <= dot_axes; ++axis) {
      for (const int threads : {1, 4, warp_size, dot_threads}) {
        for (int lanes = 1; lanes <= threads && lanes < 2 * arguments_.axes[axis - 1].taps;
             lanes *= 2)
          all.push_back({axis, threads, lanes});
      }
    }
    return all;
  }

 private:
  static int block_of(int count) { return ceil_div(count, ceil_div(count, most_dot_block)); }

  std::optional<DotLayout> layout_of(const DotParams& params) const override {
    const auto [axis, threads, lanes] = params;
    if (axis > dot_axes || !std::has_single_bit(unsigned(threads)) || threads > dot_threads ||
        !std::has_single_bit(unsigned(lanes)) || lanes > threads) {
      return std::nullopt;
    }
    DotLayout layout{
        block_of(arguments_.images.count), block_of(arguments_.filters.count), arguments_, {}};
    DotArguments& arguments = layout.arguments;
    std::swap(arguments.axes[0], arguments.axes[axis - 1]);
    arguments.images.blocks = divisor_of(ceil_div(arguments.images.count, layout.images));
    arguments.filters.blocks = divisor_of(ceil_div(arguments.filters.count, layout.filters));
    double tasks =
        double(c_.groups) * arguments.images.blocks.value * arguments.filters.blocks.value;
    for (const Divisor& positions : arguments.positions) tasks *= positions.value;
    const double rows =
        most_taps(arguments.axes[1]) * most_taps(arguments.axes[2]) * most_taps(arguments.axes[3]);
    const double chain = std::max(rows * lanes / threads, most_taps(arguments.axes[0]) / lanes);
    if (tasks > most_position || chain > (c_.element_bytes() == 2 ? most_half_chain : most_chain))
      return std::nullopt;
    arguments.tasks = unsigned(tasks);
    arguments.thread_bits = std::countr_zero(unsigned(threads));
    arguments.lane_bits = std::countr_zero(unsigned(lanes));
    const Block block{dot_threads, 40 + 3 * layout.images * layout.filters};
    layout.estimate = {std::ceil(tasks * threads / dot_threads), block,
                       cost_of(layout, threads, lanes)};
    return layout;
  }

  Cost cost_of(const DotLayout& layout, int threads, int lanes) const {
    const DotArguments& arguments = layout.arguments;
    const auto& [inner, second, third, fourth] = arguments.axes;
    const DotAxis& width = arguments_.axes[2];
    const bool has_near_groups = arguments.near_groups.value > 1;
    const int own_lanes = std::min(lanes, warp_size);
    const double own_tasks = std::max(1, warp_size / threads);
    // Of one load of a warp.
    const auto lines = [&](Index lane_stride, double task_stride) {
      const auto spanned = [&](double count, double stride) {
        return std::min(count, 1 + std::abs(stride) * c_.element_bytes() * (count - 1) / 128);
      };
      return spanned(own_lanes, double(lane_stride)) * spanned(own_tasks, task_stride) * warp_size /
             own_lanes / own_tasks;
    };
    const double cache_cycles =
        layout.images * lines(inner.image_step * inner.image_stride,
                              double(has_near_groups ? arguments.images.group_stride
                                                     : width.stride * width.image_stride)) +
        layout.filters * lines(inner.tap_step.value * inner.filter_stride,
                               has_near_groups ? double(arguments.filters.group_stride) : 0);
    const double products = layout.images * layout.filters;
    const Cost step{6 + 4.0 * (layout.images + layout.filters) + products, cache_cycles, 0,
                    16 * cache_cycles, 0.25};
    const auto taps = [&](const DotAxis& axis) { return mean_taps(arguments, axis); };
    const double rows = std::ceil(taps(second) * taps(third) * taps(fourth) * lanes / threads);
    return rows * (Cost{50 + 2 * products, 0, 0, 0, 0.3} + std::ceil(taps(inner) / lanes) * step) +
           Cost{250 + 30 * products, 0, 0, 0, 2};
  }

  ExecutablePtr plan_layout(Gpu& gpu, const DotLayout& layout) const override {
    return std::make_shared<DotPlan>(gpu, c_, layout);
  }

  Correlation c_;
  DotArguments arguments_;
};

FamilyOffer dots_for(const Problem& problem, const GpuLimits& /*limits*/) {
  const CorrelationOffer offered = offer_correlation(problem);
  const auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  if (c->dtype == DType::f64) return "it takes bf16, f16 and f32";
  if (std::ranges::any_of(c->axes,
                          [](const Window& axis) { return axis.upsample > most_dot_upsample; }))
    return fmt::format("its backward-data takes strides up to {}", most_dot_upsample);
  DotArguments arguments = c->is_gradient() ? arguments_of_gradient(*c) : arguments_of_sweep(*c);
  arguments.bias_stride = c->bias_stride;
  arguments.epilogue = c->epilogue;
  // Neighbouring threads should read neighbouring elements.
  if (c->in.has_contiguous_channels()) arguments.near_groups = divisor_of(c->groups);
  double terms = 1;
  for (const DotAxis& axis : arguments.axes) terms *= axis.taps;
  if (terms < least_dot_terms || c->fan_out > most_dot_outputs) {
    return fmt::format("it takes sums of {} terms or more, and groups of up to {} outputs",
                       least_dot_terms, most_dot_outputs);
  }
  return std::make_unique<Dots>(*c, arguments);
}

}  // namespace

std::unique_ptr<const Algorithm> make_dots(Gpu& gpu) {
  return std::make_unique<RankedAlgorithm>(gpu, "dots", dots_for);
}

}  // namespace faltung::cuda
