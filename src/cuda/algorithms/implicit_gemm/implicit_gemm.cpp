// Tiles and splits for the matrix product on the CUDA cores. It serves f32 and f64, where NVIDIA's
// kernels sum in chains too long for the window contract, and any type when nothing else may run.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "cuda/algorithms/implicit_gemm/products.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung::cuda {
namespace {

// Each is a launch.
constexpr Index most_gemm_phases = 64;
constexpr Index most_gemm_elements = Index{1} << 30;
constexpr int sector_bytes = 32;

struct GemmLayout {
  GemmShape shape;
  CostEstimate estimate;
};

Index tiles_of(const GemmArguments& product, const GemmShape& shape) {
  return Index{ceil_div(product.rows.count, shape.rows)} *
         ceil_div<Index>(product.columns.value, shape.columns) * product.groups.value;
}

Index outputs_of(const GemmArguments& product) {
  return Index{product.rows.count} * product.columns.value * product.groups.value;
}

class GemmPlan final : public Executable {
 public:
  GemmPlan(Gpu& gpu, const Correlation& c, std::vector<GemmArguments> products,
           const GemmLayout& layout)
      : pass_(c.pass), shape_(layout.shape), products_(std::move(products)) {
    const Block& block = layout.estimate.block;
    multiply_ = gpu.load({"algorithms/implicit_gemm/implicit_gemm.cuh",
                          instance_of("implicit_gemm", c.dtype, shape_), "GemmArguments",
                          block.threads, resident_blocks(block, gpu.limits()), block.shared_bytes});
    for (GemmArguments& product : products_) {
      const int terms = std::max(product.terms.count, 1);
      product.row_tiles = divisor_of(ceil_div(product.rows.count, shape_.rows));
      product.column_tiles = divisor_of(ceil_div(c.fan_out, shape_.columns));
      product.terms_per_split = round_up(ceil_div(terms, layout.estimate.splits), gemm_depth);
      product.splits = ceil_div(terms, product.terms_per_split);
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
      multiply_(tiles_of(product, shape_) * product.splits, &product, stream);
      if (product.splits > 1)
        add_(ceil_div<Index>(outputs_of(product), gemm_adding_threads), &product, stream);
    }
  }

 private:
  Pass pass_;
  GemmShape shape_;
  std::vector<GemmArguments> products_;
  Kernel multiply_;
  Kernel add_;
  std::size_t workspace_bytes_ = 0;
};

// How a warp loads one factor.
struct GemmLoads {
  bool is_along_terms;
  double sectors;
};

// `offset_of(line, term)` counts from a row's or column's first term.
template <class OffsetOf>
GemmLoads choose_loads(int element_bytes, const OffsetOf& offset_of) {
  const auto sectors_of = [&](unsigned terms) {
    std::set<unsigned> sectors;
    for (unsigned lane = 0; lane < warp_size; ++lane)
      sectors.insert(offset_of(lane / terms, lane % terms) / (sector_bytes / element_bytes));
    return double(sectors.size());
  };
  const double along_lines = sectors_of(1);
  const double along_terms = sectors_of(gemm_depth);
  // Along lines a thread keeps its row, which saves instructions.
  return 1.5 * along_terms < along_lines ? GemmLoads{true, along_terms}
                                         : GemmLoads{false, along_lines};
}

struct GemmParams {
  int rows;
  int columns;
  int is_unsplit = 0;
};

class GemmFamily final : public KernelFamilyOf<GemmParams, GemmLayout> {
 public:
  GemmFamily(Correlation correlation, const GpuLimits& limits)
      : c_(std::move(correlation)), limits_(limits), products_(products_of(c_)) {
    const GemmArguments& product =
        *std::ranges::max_element(products_, {}, [](const auto& one) { return one.terms.count; });
    image_ = choose_loads(c_.element_bytes(), [&](unsigned row, unsigned term) {
      return offset_in(product.rows, row, &GemmPlace::image) +
             offset_in(product.terms, term, &GemmPlace::image);
    });
    second_ = choose_loads(c_.element_bytes(), [&](unsigned column, unsigned term) {
      return column * product.column_strides.second +
             offset_in(product.terms, term, &GemmPlace::other);
    });
  }

  Naming naming() const override { return {"tile={}x{}", ",unsplit"}; }

  std::vector<GemmParams> configs() const override {
    std::vector<GemmParams> all;
    all.reserve(std::size(tiles));
    for (const auto& [rows, columns] : tiles) all.push_back({rows, columns});
    return all;
  }

  std::vector<GemmParams> configs_without_workspace() const override {
    std::vector<GemmParams> all = configs();
    for (GemmParams& params : all) params.is_unsplit = 1;
    return all;
  }

 private:
  static constexpr std::array<std::pair<int, int>, 5> tiles{
      {{128, 128}, {256, 64}, {128, 64}, {64, 64}, {128, 32}}};

  std::optional<GemmLayout> layout_of(const GemmParams& params) const override {
    if (std::ranges::count(tiles, std::pair(params.rows, params.columns)) == 0) return std::nullopt;
    const GemmShape shape{params.rows, params.columns, count_padded_axes(c_, products_),
                          image_.is_along_terms ? 1 : 0, second_.is_along_terms ? 1 : 0};
    const int real_bytes = std::max(c_.element_bytes(), 4);
    const int threads = shape.threads();
    const Block block{threads, real_bytes == 8 ? 248 : (threads == 256 ? 128 : 168),
                      shape.reals() * real_bytes + shape.places() * GemmShape::place_bytes};
    if (resident_blocks(block, limits_) == 0) return std::nullopt;

    const double image_loads = double(shape.rows) * gemm_depth / threads;
    const double second_loads = double(shape.columns) * gemm_depth / threads;
    const double sectors = image_loads * image_.sectors + second_loads * second_.sectors;
    const Cost per_round{
        .instructions = 64.0 * gemm_depth * (real_bytes == 8 ? limits_.f64_ratio : 1) + 80 +
                        11 * image_loads + 6 * second_loads,
        .cache_cycles = 16.0 * real_bytes + 3 * (image_loads + second_loads) + sectors / 2,
        .bytes = (image_loads + second_loads) * warp_size * c_.element_bytes() +
                 sectors * sector_bytes / 4,
        .trips = 0.1};
    const Cost per_block{.instructions = 2000, .bytes = 64.0 * warp_size * real_bytes, .trips = 2};
    double terms = 0;
    for (const GemmArguments& product : products_) terms += product.terms.count;
    const auto phases = double(products_.size());
    const auto rounds = static_cast<Index>(std::ceil(std::max(terms / phases, 1.0) / gemm_depth));
    const Index blocks = tiles_of(products_.front(), shape);
    CostEstimate estimate =
        params.is_unsplit != 0
            ? CostEstimate{double(blocks), block, double(rounds) * per_round + per_block}
            : split({blocks, block, rounds, per_round, per_block,
                     double(outputs_of(products_.front())) * real_bytes},
                    limits_);
    estimate.other_seconds += (phases - 1) * seconds_of(estimate, 0, limits_);
    return GemmLayout{shape, estimate};
  }

  ExecutablePtr plan_layout(Gpu& gpu, const GemmLayout& layout) const override {
    return std::make_shared<GemmPlan>(gpu, c_, products_, layout);
  }

  Correlation c_;
  GpuLimits limits_;
  std::vector<GemmArguments> products_;
  GemmLoads image_{};
  GemmLoads second_{};
};

FamilyOffer implicit_gemm_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer offered = offer_correlation(problem);
  const auto* c = std::get_if<Correlation>(&offered);
  if (c == nullptr) return std::get<std::string>(offered);
  for (const auto& [operand, role, desc] : problem.operands()) {
    const Reach reach = reach_of(desc);
    if (std::max(reach.end - reach.begin, desc.element_count()) > most_gemm_elements)
      return "a tensor is too large for 32-bit offsets";
  }
  const auto& [z, y, x] = c->axes;
  if (const Index phases = Index{z.upsample} * y.upsample * x.upsample; phases > most_gemm_phases)
    return fmt::format("the stride has {} phases, more than {}", phases, most_gemm_phases);
  if (c->fan_out == 1 && c->groups > 1) return "its tiles need several output channels in a group";
  return std::make_unique<GemmFamily>(without_idle_taps(*c), limits);
}

}  // namespace

std::unique_ptr<const Algorithm> make_implicit_gemm(Gpu& gpu) {
  return std::make_unique<RankedAlgorithm>(gpu, "implicit_gemm", implicit_gemm_for);
}

}  // namespace faltung::cuda
