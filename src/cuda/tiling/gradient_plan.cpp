#include <algorithm>

#include "cuda/tiling/plans.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {
namespace {

Index compute_bytes_of(DType dtype) { return std::max<Index>(Index(size_of(dtype)), 4); }

class GradientPlan final : public GatedPlan {
 public:
  GradientPlan(Gpu& gpu, const Problem& problem, const GradientArguments& arguments, Kernel sum,
               Index blocks, const GradientTraits& traits)
      : has_weights_(problem.pass() == Pass::backward_filter),
        sums_bias_(traits.sums_bias),
        swaps_images_(traits.swaps_images),
        bias_stride_(geometry_of(problem).bias_stride),
        arguments_(arguments),
        blocks_(blocks),
        sum_(std::move(sum)) {
    arguments_.partials.epilogue = epilogue_of(problem);
    const bool scatters =
        traits.order == PartialOrder::channels_last &&
        scatters_channels(arguments.partials.weights, double(problem.w().element_count()));
    if (arguments.partials.count > 1 || scatters || traits.always_has_partials)
      plan_adding(gpu, problem, traits.order);
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    run_gated(nullptr, tensors, workspace, stream);
  }

  void run_gated(Gate gate, const Tensors& tensors, void* workspace, Stream stream) const override {
    void* const db = has_weights_ ? tensors.db : tensors.out;
    GradientArguments arguments = arguments_;
    arguments.gate = gate;
    arguments.x.data = swaps_images_ ? tensors.dy : tensors.x;
    arguments.dy.data = swaps_images_ ? tensors.x : tensors.dy;
    set_addresses(arguments.prologue, tensors);
    Partials& partials = arguments.partials;
    if (partials.stride == 0) {
      partials.weights.data = tensors.out;
      partials.biases = db;
      partials.bias_stride = bias_stride_;
      sum_(blocks_, &arguments, stream);
      return;
    }
    AddPartialsArguments adding = adding_;
    adding.gate = gate;
    adding.partials = partials.weights.data = workspace;
    adding.weights = tensors.out;
    if (db != nullptr) {
      partials.biases = static_cast<std::byte*>(workspace) + weight_bytes_;
      adding.biases = db;
      adding.bias_stride = bias_stride_;
      adding.bias_count = arguments.dy.channels;
    }
    sum_(blocks_, &arguments, stream);
    add_(ceil_div(adding.weight_count + adding.bias_count,
                  partial_threads / adding.adders * adding_run_),
         &adding, stream);
  }

 private:
  void plan_adding(Gpu& gpu, const Problem& problem, PartialOrder order) {
    Partials& partials = arguments_.partials;
    if (has_weights_) lay_out_weights(problem, order);
    partials.stride = partial_stride_of(problem);
    partials.bias_stride = 1;
    weight_bytes_ = adding_.weight_count * compute_bytes_of(problem.dtype());
    workspace_bytes_ =
        checked_mul(partials.stride * partials.count, compute_bytes_of(problem.dtype()));
    adding_.count = partials.count;
    adding_.stride = partials.stride;
    adding_.adders = std::min(std::bit_ceil(unsigned(ceil_div(partials.count, 8))), 32U);
    adding_.epilogue = partials.epilogue;
    const TensorDesc& dw = problem.w();
    const bool is_plain = !sums_bias_ && order == PartialOrder::any &&
                          partials.epilogue.beta == 0 && dw == packed_like(dw) &&
                          adding_.weight_count % packed_partial_run == 0;
    if (is_plain) adding_run_ = packed_partial_run;
    add_ = gpu.load({"device/partials.cuh",
                     fmt::format("{}<{}>", is_plain ? "add_packed_partials" : "add_partials",
                                 device_type(problem.output().dtype)),
                     "AddPartialsArguments", partial_threads, 1, 0, true});
  }

  // Adding goes through the partials in order if there are many, and otherwise through dw.
  void lay_out_weights(const Problem& problem, PartialOrder partial_order) {
    const TensorDesc& dw = problem.w();
    const TensorDesc partial = partial_order == PartialOrder::channels_last
                                   ? TensorDesc::packed(dw.dtype, dw.shape, Layout::ohwi)
                                   : packed_like(dw);
    const AxisOrder order = memory_order(arguments_.partials.count >= 8 ? partial : dw);
    for (int place = 0; place < dw.shape.size(); ++place) {
      const int axis = order[dw.shape.size() - 1 - place];
      adding_.extents[place] = divisor_of(dw.shape[axis]);
      adding_.strides[place] = effective_stride(dw, axis);
      adding_.partial_strides[place] = static_cast<unsigned>(effective_stride(partial, axis));
    }
    adding_.weight_count = static_cast<unsigned>(dw.element_count());
    Operands operands = operands_of(problem);
    operands.w = partial;
    const Problem packed(problem.pass(), operands, problem.options());
    arguments_.partials.weights = std::get<Correlation>(offer_correlation(packed)).filter;
  }

  bool has_weights_;
  bool sums_bias_;
  bool swaps_images_;
  Index bias_stride_;
  GradientArguments arguments_;
  Index blocks_;
  Kernel sum_;
  AddPartialsArguments adding_{};
  Kernel add_;
  unsigned adding_run_ = 1;
  Index weight_bytes_ = 0;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace

ExecutablePtr plan_gradient(Gpu& gpu, const Problem& problem, const GradientArguments& arguments,
                            const Launch& launch, const GradientTraits& traits) {
  const Block& block = launch.estimate.block;
  Kernel sum = gpu.load({launch.header, launch.function, "GradientArguments", block.threads,
                         resident_blocks(block, gpu.limits()), block.shared_bytes});
  return std::make_shared<GradientPlan>(gpu, problem, arguments, std::move(sum),
                                        static_cast<Index>(launch.estimate.blocks), traits);
}

ExecutablePtr plan_partials(Gpu& gpu, const Problem& problem, int count, const ExecutablePtr& sum) {
  const auto run = [sum](Index /*blocks*/, const void* given, Stream stream) {
    const auto& filled = *static_cast<const GradientArguments*>(given);
    sum->run({.x = filled.x.data,
              .dy = filled.dy.data,
              .out = const_cast<void*>(filled.partials.weights.data),
              .input_scale = filled.prologue.scale.data,
              .input_shift = filled.prologue.shift.data},
             nullptr, stream);
  };
  GradientArguments arguments{};
  arguments.partials.count = count;
  return std::make_shared<GradientPlan>(
      gpu, problem, arguments, run, count,
      GradientTraits{.sums_bias = false, .always_has_partials = true});
}

Index partial_stride_of(const Problem& problem) {
  const Index weights = problem.pass() == Pass::backward_filter ? problem.w().element_count() : 0;
  return round_up<Index>(weights + problem.y().shape[1], 8);
}

bool scatters_channels(const Filter& filter, double weights) {
  return filter.strides.channel > 1 && weights > 2e5;
}

GradientArguments gradient_arguments(const Correlation& correlation, const Tiling& tiling,
                                     const CostEstimate& estimate) {
  return {correlation.in.image,
          correlation.out.image,
          tiling,
          correlation.groups,
          {},
          {},
          {estimate.splits, 0, correlation.filter, nullptr, 0, {}},
          nullptr,
          correlation.block.prologue};
}

double partial_bytes_of(const Correlation& correlation) {
  return double(correlation.out.image.channels) * correlation.fan_in * correlation.taps() *
         double(compute_bytes_of(correlation.dtype));
}

int count_lanes(int vectors, int threads) {
  // Few lanes leave many workers, and so few partials; but a warp's loads should fill their
  // sectors.
  int best = 1;
  double best_use = 0;
  for (int lanes = std::min(vectors, 8); lanes <= std::min(vectors, threads / 2); ++lanes) {
    const bool keeps_sectors = lanes == vectors || lanes % 4 == 0;
    const double use = double(vectors) / round_up(vectors, lanes) *
                       double(threads - threads % lanes) / threads * (keeps_sectors ? 1 : 0.9) *
                       (lanes < 16 ? 0.92 : 1);
    if (use > best_use) {
      best = lanes;
      best_use = use;
    }
  }
  return best;
}

}  // namespace faltung::cuda
