// The host side of pointwise.cuh for a layer that is cut into regions.
#include <algorithm>
#include <limits>

#include "cuda/algorithms/pointwise/product.hpp"
#include "cuda/algorithms/regions/cuts.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/tiling/staging.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {
namespace {

// Over a plain product, for the divisions in its addresses.
constexpr double gathering_slowdown = 1.2;

struct RegionLayout {
  PointwiseShape shape;
  RegionArguments arguments;
  CostEstimate estimate;
  std::optional<TileSpec> b_tiles;
};

class RegionPlan final : public Executable {
 public:
  RegionPlan(Gpu& gpu, const Problem& problem, const RegionLayout& layout)
      : pass_(problem.pass()),
        dtype_(problem.dtype()),
        arguments_(layout.arguments),
        blocks_(static_cast<Index>(layout.estimate.blocks)),
        kernel_(gpu.load({"algorithms/pointwise/pointwise.cuh",
                          instance_of("pointwise", dtype_, layout.shape), "RegionArguments",
                          pointwise_threads, 1, layout.shape.shared_bytes()})) {
    if (layout.b_tiles) map_b_ = gpu.mapper_for(*layout.b_tiles);
  }

  bool reads_residual() const override { return true; }

  void run(const Tensors& tensors, void* /*workspace*/, Stream stream) const override {
    RegionArguments arguments = arguments_;
    set_addresses(arguments, tensors, pass_, dtype_);
    if (map_b_) arguments.b_map = map_b_(arguments.b.data);
    kernel_(blocks_, &arguments, stream);
  }

 private:
  Pass pass_;
  DType dtype_;
  RegionArguments arguments_;
  Index blocks_;
  Kernel kernel_;
  TensorMapper map_b_;
};

struct RegionParams {
  int columns;
};

class RegionFamily final : public KernelFamilyOf<RegionParams, RegionLayout> {
 public:
  /// `inner` is the problem, or that with a copy of its filter.
  RegionFamily(const Problem& problem, Problem inner, EpilogueKind kind, Regions regions,
               const GpuLimits& limits)
      : problem_(problem),
        inner_(std::move(inner)),
        kind_(kind),
        regions_(std::move(regions)),
        limits_(limits) {}

  Naming naming() const override { return {"columns={}"}; }

  std::vector<RegionParams> configs() const override {
    std::vector<RegionParams> all;
    for (const int most : {64, 96, 128, 192, 256})
      all.push_back({even_columns(all_columns(), most)});
    return all;
  }

 private:
  bool is_gradient() const { return problem_.pass() == Pass::backward_filter; }
  int bytes() const { return int(size_of(problem_.dtype())); }
  int all_columns() const { return regions_.matrices.b.argument.walks[0].count; }
  int rounds_of(const Region& region) const {
    return ceil_div(region.sum.count, panel_width / bytes());
  }

  // TMA takes a packed filter with channels last, if no round of the sum crosses two taps.
  std::optional<TileSpec> filter_tiles(int columns) const {
    const TensorDesc& w = inner_.w();
    const MatrixView& b = regions_.matrices.b;
    const int depth = panel_width / bytes();
    const Index row = w.element_count() / w.shape[0];
    const int rows = b.sheet.is_turned != 0 ? depth : columns;
    if (is_gradient() || !is_packed(w, Layout::ohwi) || is_narrow(b.sheet, bytes()) ||
        b.argument.walks[1].bases[0].value % depth != 0 || w.shape[0] < rows || row < depth)
      return std::nullopt;
    return TileSpec{bytes(),
                    rows,
                    true,
                    0,
                    {std::uint64_t(row), std::uint64_t(w.shape[0]), 1, 1},
                    {std::uint64_t(row * bytes()), 0, 0}};
  }

  int splits_for(int columns) const {
    if (!is_gradient()) return 1;
    Index tiles = 0;
    for (const Region& region : regions_.all)
      tiles +=
          Index{ceil_div(region.rows.count, pointwise_rows)} * ceil_div(all_columns(), columns);
    return std::max(1, std::min(int(limits_.multiprocessors / tiles),
                                rounds_of(regions_.all.front()) / least_split_rounds));
  }

  std::optional<RegionLayout> layout_of(const RegionParams& params) const override {
    if (params.columns % 8 != 0 || params.columns > most_pointwise_columns) return std::nullopt;
    const int splits = splits_for(params.columns);
    const bool writes_partials = splits > 1 || (is_gradient() && problem_.options().beta != 0);
    const Regions regions = writes_partials ? regions_of_partials() : regions_;
    const auto& [a, b, d, gaps] = regions.matrices;
    RegionLayout layout{{.a = a.sheet,
                         .b = b.sheet,
                         .d = d.sheet,
                         .columns = params.columns,
                         .buffers = most_pointwise_buffers,
                         .epilogue_kind = kind_,
                         .has_regions = 1},
                        {arguments_of(problem_, regions.matrices), {}},
                        {},
                        filter_tiles(params.columns)};
    PointwiseShape& shape = layout.shape;
    shape.b.is_mapped = layout.b_tiles ? 1 : 0;
    while (shape.shared_bytes() > limits_.shared_bytes_per_block) --shape.buffers;
    double other_seconds = inner_ == problem_ ? 0 : launch_seconds;
    if (writes_partials) {
      shape.writes_partials = 1;
      shape.d.run = std::min(shape.d.run, 4);
      layout.arguments.alpha = 1;
      layout.arguments.partial_stride = partial_stride_of(problem_);
      other_seconds =
          packing_seconds(4.0 * splits * double(partial_stride_of(problem_)), limits_) / 2;
    }
    if (!deal_out_jobs(layout, regions.all, splits)) return std::nullopt;
    layout.estimate.other_seconds = other_seconds;
    return layout;
  }

  Regions regions_of_partials() const {
    return std::get<Regions>(offer_regions(with_filter(problem_, packed_like(problem_.w()))));
  }

  // False if there are too many.
  bool deal_out_jobs(RegionLayout& layout, const std::vector<Region>& regions, int splits) const {
    RegionArguments& arguments = layout.arguments;
    const int column_tiles = ceil_div(all_columns(), layout.shape.columns);
    for (Region& unused : arguments.regions)
      unused.first_job = std::numeric_limits<unsigned>::max();
    Index jobs = 0;
    double all_cycles = 0;
    double longest = 0;
    double shortest = 0;
    for (Region* to = arguments.regions; Region region : regions) {
      const int row_tiles = ceil_div(region.rows.count, pointwise_rows);
      const int rounds = ceil_div(rounds_of(region), splits);
      const Index count = Index{row_tiles} * column_tiles * splits;
      region.first_job = unsigned(jobs);
      region.row_tiles = divisor_of(row_tiles);
      region.split_depth = rounds * (panel_width / bytes());
      *to++ = region;
      jobs += count;
      shortest = gathering_slowdown * job_cost(layout.shape, rounds, bytes()).tensor_cycles;
      longest = std::max(longest, shortest);
      all_cycles += double(count) * shortest;
    }
    if (jobs > most_position) return false;
    arguments.column_tiles = divisor_of(column_tiles);
    arguments.jobs = unsigned(jobs);
    const auto blocks = double(std::min<Index>(jobs, limits_.multiprocessors));
    const double busiest =
        double(jobs) > blocks
            ? std::max({longest, 2 * shortest, all_cycles / blocks + shortest / 2})
            : longest;
    layout.estimate = {blocks,
                       {pointwise_threads, pointwise_registers, layout.shape.shared_bytes()},
                       {.tensor_cycles = busiest, .trips = 2},
                       0,
                       splits};
    return true;
  }

  ExecutablePtr plan_layout(Gpu& gpu, const RegionLayout& layout) const override {
    ExecutablePtr plan = std::make_shared<RegionPlan>(gpu, inner_, layout);
    if (layout.shape.writes_partials != 0)
      return plan_partials(gpu, problem_, layout.estimate.splits, plan);
    return after_filter_copy(gpu, problem_, inner_, plan);
  }

  const Problem& problem_;
  Problem inner_;
  EpilogueKind kind_;
  Regions regions_;
  GpuLimits limits_;
};

FamilyOffer regions_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer correlation = offer_product(problem, limits);
  const auto* c = std::get_if<Correlation>(&correlation);
  if (c == nullptr) return std::get<std::string>(correlation);
  const Problem inner = with_loadable_filter(problem);
  auto offered = offer_regions(inner);
  auto* regions = std::get_if<Regions>(&offered);
  if (regions == nullptr) return std::get<std::string>(offered);
  if (std::string reason = refusal_to_load(regions->matrices, c->element_bytes()); !reason.empty())
    return reason;
  return std::make_unique<RegionFamily>(problem, inner, c->epilogue_kind(), std::move(*regions),
                                        limits);
}

}  // namespace

std::unique_ptr<const Algorithm> make_regions(Gpu& gpu) {
  const std::initializer_list<std::string_view> uses{"cuda/algorithms/pointwise/"};
  return std::make_unique<RankedAlgorithm>(gpu, "regions", regions_for,
                                           BlockParts{.scale = true, .wide_bias = true}, uses);
}

}  // namespace faltung::cuda
