// A pass as matrix products that gather their factors: their tiles, splits and launches.
#include "cuda/algorithms/implicit_gemm/product_kernel.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cuda/tiling/plans.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung::cuda {
namespace {

// Each is a launch.
constexpr Index most_gemm_phases = 64;

struct GemmLayout {
  ProductKernel kernel;
  CostEstimate estimate;
};

Index outputs_of(const GemmArguments& product) {
  return Index{product.rows.count} * product.columns.value * product.groups.value;
}

class GemmPlan final : public Executable {
 public:
  GemmPlan(Gpu& gpu, const Correlation& c, std::vector<GemmArguments> products,
           const GemmLayout& layout)
      : pass_(c.pass),
        kernel_(layout.kernel),
        products_(std::move(products)),
        multiply_(kernel_.load(gpu)) {
    for (GemmArguments& product : products_) {
      kernel_.cut(product, layout.estimate.splits);
      product.writes_along_columns =
          product.splits == 1 && product.column_strides.out == 1 && c.fan_out > 1 ? 1 : 0;
      if (product.splits == 1) continue;
      workspace_bytes_ = std::max<std::size_t>(
          workspace_bytes_,
          checked_mul(outputs_of(product) * product.splits, std::max(c.element_bytes(), 4)));
    }
    if (workspace_bytes_ == 0) return;
    add_ = gpu.load({"algorithms/implicit_gemm/implicit_gemm.cuh",
                     fmt::format("add_splits<{}>", device_type(c.dtype)), "GemmArguments",
                     gemm_adding_threads, 1, 0, true});
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    for (GemmArguments product : products_) {
      product.image = pass_ == Pass::backward_data ? tensors.dy : tensors.x;
      product.second = pass_ == Pass::backward_filter ? tensors.dy : tensors.w;
      product.bias = tensors.bias;
      product.out = tensors.out;
      product.partial_sums = workspace;
      multiply_(kernel_.tiles_of(product) * product.splits, &product, stream);
      if (product.splits > 1)
        add_(ceil_div<Index>(outputs_of(product), gemm_adding_threads), &product, stream);
    }
  }

 private:
  Pass pass_;
  ProductKernel kernel_;
  std::vector<GemmArguments> products_;
  Kernel multiply_;
  Kernel add_;
  std::size_t workspace_bytes_ = 0;
};

struct GemmParams {
  ProductTile tile;
  int is_unsplit = 0;
};

class GemmFamily final : public KernelFamilyOf<GemmParams, GemmLayout> {
 public:
  GemmFamily(Correlation correlation, const ProductCores& cores, const GpuLimits& limits)
      : c_(std::move(correlation)), cores_(cores), limits_(limits), products_(products_of(c_)) {}

  Naming naming() const override { return {"tile={}x{}", ",unsplit"}; }

  std::vector<GemmParams> configs() const override {
    std::vector<GemmParams> all;
    all.reserve(cores_.tiles.size());
    for (const ProductTile& tile : cores_.tiles) all.push_back({tile});
    return all;
  }

  std::vector<GemmParams> configs_without_workspace() const override {
    std::vector<GemmParams> all = configs();
    for (GemmParams& params : all) params.is_unsplit = 1;
    return all;
  }

 private:
  std::optional<GemmLayout> layout_of(const GemmParams& params) const override {
    const std::optional<ProductKernel> kernel = cores_.find(c_, products_, params.tile, limits_);
    if (!kernel) return std::nullopt;
    const int most_terms = longest_of(products_).terms.count;
    double terms = 0;
    for (const GemmArguments& product : products_) terms += product.terms.count;
    const auto phases = double(products_.size());
    const auto rounds =
        static_cast<Index>(std::ceil(std::max(terms / phases, 1.0) / kernel->depth));
    const Index blocks = kernel->tiles_of(products_.front());
    const double sum_bytes =
        double(outputs_of(products_.front())) * std::max(c_.element_bytes(), 4);
    CostEstimate estimate =
        params.is_unsplit != 0
            ? CostEstimate{double(blocks), kernel->block,
                           double(rounds) * kernel->per_round + kernel->per_block}
            : split({blocks, kernel->block, rounds, kernel->per_round, kernel->per_block, sum_bytes,
                     false, kernel->most_rounds},
                    limits_);
    // Those of other phases may be a little longer than the mean.
    if (most_terms / kernel->depth / estimate.splits / 2 > kernel->most_rounds) return std::nullopt;
    estimate.other_seconds += (phases - 1) * seconds_of(estimate, 0, limits_);
    return GemmLayout{*kernel, estimate};
  }

  ExecutablePtr plan_layout(Gpu& gpu, const GemmLayout& layout) const override {
    return std::make_shared<GemmPlan>(gpu, c_, products_, layout);
  }

  Correlation c_;
  ProductCores cores_;
  GpuLimits limits_;
  std::vector<GemmArguments> products_;
};

}  // namespace

Index ProductKernel::tiles_of(const GemmArguments& product) const {
  return Index{ceil_div(product.rows.count, tile[0])} *
         ceil_div<Index>(product.columns.value, tile[1]) * product.groups.value;
}

void ProductKernel::cut(GemmArguments& product, int splits) const {
  const int terms = std::max(product.terms.count, 1);
  product.row_tiles = divisor_of(ceil_div(product.rows.count, tile[0]));
  product.column_tiles = divisor_of(ceil_div<Index>(product.columns.value, tile[1]));
  product.terms_per_split = round_up(ceil_div(terms, splits), depth);
  product.splits = ceil_div(terms, product.terms_per_split);
}

Kernel ProductKernel::load(Gpu& gpu) const {
  return gpu.load({header, function, "GemmArguments", block.threads,
                   resident_blocks(block, gpu.limits()), block.shared_bytes});
}

std::optional<ProductKernel> ProductCores::find(const Correlation& c,
                                                const std::vector<GemmArguments>& products,
                                                ProductTile tile, const GpuLimits& limits) const {
  if (std::ranges::count(tiles, tile) == 0) return std::nullopt;
  ProductKernel found = kernel(c, products, tile, limits);
  return resident_blocks(found.block, limits) > 0 ? std::optional(std::move(found)) : std::nullopt;
}

std::string refusal_to_gather(const Problem& problem) {
  for (const auto& [operand, role, desc] : problem.operands()) {
    const Reach reach = reach_of(desc);
    if (std::max(reach.end - reach.begin, desc.element_count()) > most_gemm_elements)
      return "a tensor is too large for 32-bit offsets";
  }
  return "";
}

FamilyOffer products_for(const Problem& problem, const Correlation& c, const ProductCores& cores,
                         const GpuLimits& limits) {
  if (std::string reason = refusal_to_gather(problem); !reason.empty()) return reason;
  const auto& [z, y, x] = c.axes;
  if (const Index phases = Index{z.upsample} * y.upsample * x.upsample; phases > most_gemm_phases)
    return fmt::format("the stride has {} phases, more than {}", phases, most_gemm_phases);
  if (c.fan_out == 1 && c.groups > 1 && c.fan_in == 1)
    return "its tiles need several channels in a group";
  return std::make_unique<GemmFamily>(without_idle_taps(c), cores, limits);
}

}  // namespace faltung::cuda
