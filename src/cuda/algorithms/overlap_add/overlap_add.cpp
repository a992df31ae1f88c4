// A sweep as one product of its input pixels with all taps, whose patches are then added up. That
// multiplies no zeros of a stride or of a wide padding, and the taps fill the columns that a few
// output channels would leave empty. The taps of any axis may stay in the product's sum instead.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "cuda/algorithms/implicit_gemm/product_kernel.hpp"
#include "cuda/algorithms/overlap_add/arguments.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/tiling/staging.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// With fewer of both, the kernels that sum in place are ahead.
constexpr int least_overlap_taps = 16;
constexpr int least_overlap_phases = 8;
// So many neighbours fill half a sector of sums.
constexpr int least_neighbours = 4;

struct OverlapParams {
  ProductTile tile;
  /// A bit for each axis whose taps are added afterwards. The last axis has the lowest.
  int axes;
};

struct OverlapLayout {
  ProductKernel kernel;
  GemmArguments product;
  OverlapShape shape;
  OverlapArguments arguments;
  CostEstimate estimate;
};

bool is_added(int axes, int axis) { return (unsigned(axes) >> unsigned(2 - axis) & 1U) != 0; }

class OverlapPlan final : public Executable {
 public:
  OverlapPlan(Gpu& gpu, const Correlation& c, const OverlapLayout& layout)
      : pass_(c.pass),
        product_(layout.product),
        arguments_(layout.arguments),
        blocks_(layout.kernel.tiles_of(product_) * product_.splits),
        workspace_bytes_(Index{product_.bare_sums} * product_.splits *
                         std::max(c.element_bytes(), 4)),
        multiply_(layout.kernel.load(gpu)),
        add_(gpu.load({"algorithms/overlap_add/overlap_add.cuh",
                       instance_of("overlap_add", c.dtype, layout.shape), "OverlapArguments",
                       overlap_threads, 6, 0, true})) {}

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    GemmArguments product = product_;
    product.image = pass_ == Pass::forward ? tensors.x : tensors.dy;
    product.second = tensors.w;
    product.partial_sums = workspace;
    multiply_(blocks_, &product, stream);
    OverlapArguments arguments = arguments_;
    arguments.sums = workspace;
    arguments.out.data = tensors.out;
    arguments.bias = tensors.bias;
    add_(ceil_div<Index>(arguments.count, overlap_threads), &arguments, stream);
  }

 private:
  Pass pass_;
  GemmArguments product_;
  OverlapArguments arguments_;
  Index blocks_;
  std::size_t workspace_bytes_;
  Kernel multiply_;
  Kernel add_;
};

class OverlapFamily final : public KernelFamilyOf<OverlapParams, OverlapLayout> {
 public:
  OverlapFamily(Correlation correlation, const ProductCores& cores, const GpuLimits& limits)
      : c_(std::move(correlation)), cores_(cores), limits_(limits) {}

  Naming naming() const override { return {"tile={}x{},axes={}"}; }

  std::vector<OverlapParams> configs() const override {
    std::vector<OverlapParams> all;
    for (int axes = 1; axes < 8; ++axes) {
      if (!may_add(axes)) continue;
      for (const ProductTile& tile : cores_.tiles) all.push_back({tile, axes});
    }
    return all;
  }

 private:
  // The product has no phases.
  bool may_add(int axes) const {
    return axes < 8 && std::ranges::all_of(
                           std::array{0, 1, 2},
                           [&](int axis) {
                             const Window& window = c_.axes.at(axis);
                             return window.upsample > 1 ? is_added(axes, axis)
                                                        : window.taps > 1 || !is_added(axes, axis);
                           });
  }

  // Whether the sums of neighbouring outputs differ in their column, and else in their row.
  bool has_neighbours_in_columns(int axes) const {
    if (c_.out.has_contiguous_channels() && c_.fan_out >= least_neighbours) return true;
    int axis = 2;
    while (axis > 0 && c_.out.image.space[axis] == 1) --axis;
    const Window& window = c_.axes.at(axis);
    return is_added(axes, axis) &&
           (window.upsample >= least_neighbours || c_.in.image.space[axis] < window.taps);
  }

  std::optional<OverlapLayout> layout_of(const OverlapParams& params) const override {
    if (!may_add(params.axes)) return std::nullopt;
    OverlapLayout layout{};
    Correlation inner = c_;
    double rows = c_.out.image.batch;
    double columns = c_.fan_out;
    for (int axis = 0; axis < 3; ++axis) {
      if (is_added(params.axes, axis)) {
        layout.shape.axes[axis] = std::exchange(inner.axes.at(axis), {});
        layout.arguments.axes[axis].pad = std::exchange(inner.pads.at(axis), 0);
        inner.out.image.space[axis] = c_.in.image.space[axis];
      }
      rows *= inner.out.image.space[axis];
      columns *= layout.shape.axes[axis].taps;
    }
    const double sums = rows * columns * c_.groups;
    if (sums > most_gemm_elements) return std::nullopt;
    const bool along_columns = has_neighbours_in_columns(params.axes);
    describe_rows(layout, inner, along_columns ? int(columns) : 1);
    layout.product = products_of(inner).front();
    describe_columns(layout, along_columns ? 1 : int(rows));
    layout.product.writes_along_columns = along_columns ? 1 : 0;
    layout.product.group_strides.out = layout.arguments.group_step = int(rows * columns);
    layout.product.bare_sums = layout.arguments.split_step = int(sums);
    layout.shape.is_along_channels = along_columns && c_.out.has_contiguous_channels() ? 1 : 0;

    std::optional<ProductKernel> kernel =
        cores_.find(inner, {layout.product}, params.tile, limits_);
    if (!kernel) return std::nullopt;
    const double sum_bytes = sums * std::max(c_.element_bytes(), 4);
    const Index rounds = ceil_div(layout.product.terms.count, kernel->depth);
    layout.estimate =
        split({kernel->tiles_of(layout.product), kernel->block, rounds, kernel->per_round,
               kernel->per_block, sum_bytes, false, kernel->most_rounds},
              limits_);
    if (rounds / layout.estimate.splits > kernel->most_rounds) return std::nullopt;
    kernel->cut(layout.product, layout.estimate.splits);
    layout.kernel = std::move(*kernel);
    layout.arguments.splits = layout.product.splits;
    layout.estimate.other_seconds +=
        adding_seconds(sums * layout.product.splits, layout.arguments.count);
    return layout;
  }

  // The rows count the pixels of `inner`, which gets the strides of the sums.
  void describe_rows(OverlapLayout& layout, Correlation& inner, int step) const {
    OverlapArguments& arguments = layout.arguments;
    Image& pixels = inner.out.image;
    arguments.out = c_.out.image;
    arguments.bias_stride = c_.bias_stride;
    arguments.epilogue = c_.epilogue;
    arguments.channels = divisor_of(c_.fan_out);
    arguments.groups = divisor_of(c_.groups);
    arguments.count = unsigned(pixels.batch) * pixels.channels;
    for (int axis = 2; axis >= 0; step *= pixels.space[axis--]) {
      OverlapAxis& own = arguments.axes[axis];
      own.outputs = divisor_of(c_.out.image.space[axis]);
      own.inputs = pixels.space[axis];
      pixels.strides.space[axis] = own.input_step = step;
      arguments.count *= own.outputs.value;
    }
    pixels.strides.outer = arguments.image_step = step;
  }

  // The columns count channels and taps as those ascend in the filter's memory.
  void describe_columns(OverlapLayout& layout, int step) const {
    struct Digit {
      int extent;
      Index stride;
      int* step;
    };
    OverlapArguments& arguments = layout.arguments;
    std::vector<Digit> digits{{c_.fan_out, c_.filter.strides.outer, &arguments.channel_step}};
    for (int axis = 0; axis < 3; ++axis) {
      digits.push_back({layout.shape.axes[axis].taps, c_.filter.strides.space[axis],
                        &arguments.axes[axis].tap_step});
    }
    std::ranges::stable_sort(digits, {}, [](const Digit& one) { return std::abs(one.stride); });
    GemmArguments& product = layout.product;
    GemmIndex& places = product.column_places = {.digits = {}, .origin = {}, .count = 1};
    product.column_strides.out = step;
    for (int number = 0; const auto& [extent, stride, own_step] : digits) {
      const int ascending = step * places.count;
      *own_step = stride < 0 ? -ascending : ascending;
      if (stride < 0) {
        arguments.origin += (extent - 1) * ascending;
        product.terms.origin.other += static_cast<unsigned>((extent - 1) * stride);
      }
      set_digit(places, number++, extent, std::abs(stride), 0);
    }
    product.columns = divisor_of(places.count);
  }

  double adding_seconds(double sums, double outputs) const {
    constexpr double seconds_per_load = 0.15e-6;
    const double bytes = 2 * sums * std::max(c_.element_bytes(), 4) + outputs * c_.element_bytes();
    const double lanes = limits_.instructions_per_cycle * warp_size * limits_.multiprocessors;
    return launch_seconds / 2 +
           std::max({bytes / limits_.rates.bytes,
                     (120 * outputs + 6 * sums) / lanes / limits_.cycles_per_second,
                     sums / outputs * seconds_per_load});
  }

  ExecutablePtr plan_layout(Gpu& gpu, const OverlapLayout& layout) const override {
    return std::make_shared<OverlapPlan>(gpu, c_, layout);
  }

  Correlation c_;
  ProductCores cores_;
  GpuLimits limits_;
};

FamilyOffer overlap_add_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer offered = offer_correlation(problem, most_gemm_elements);
  const auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  if (c->is_gradient()) return "it has no filter gradient";
  if (std::string reason = refusal_to_gather(problem); !reason.empty()) return reason;
  double phases = 1;
  for (const Window& window : c->axes) phases *= window.upsample;
  if (c->taps() < least_overlap_taps && phases < least_overlap_phases) {
    return fmt::format("it takes {} taps or more, or a stride of {} phases or more",
                       least_overlap_taps, least_overlap_phases);
  }
  if (c->groups > 1 && c->fan_in * c->fan_out == 1)
    return "its tiles need several channels in a group";
  const bool has_tensor_cores = tensor_core_refusal(*c, limits).empty();
  return std::make_unique<OverlapFamily>(
      without_idle_taps(*c), has_tensor_cores ? on_tensor_cores() : on_cuda_cores(), limits);
}

}  // namespace

std::unique_ptr<const Algorithm> make_overlap_add(Gpu& gpu) {
  const std::initializer_list<std::string_view> uses{"cuda/algorithms/implicit_gemm/",
                                                     "cuda/algorithms/implicit_mma/"};
  return std::make_unique<RankedAlgorithm>(gpu, "overlap_add", overlap_add_for, BlockParts{}, uses);
}

}  // namespace faltung::cuda
