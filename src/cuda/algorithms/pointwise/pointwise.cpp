// The host side of pointwise.cuh.
#include <algorithm>

#include "algorithm/streaming.hpp"
#include "cuda/algorithms/pointwise/borders.hpp"
#include "cuda/algorithms/pointwise/product.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/tiling/staging.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {
namespace {

// Copies of under 16 bytes wait in the L1 cache, which has what shared memory leaves.
constexpr int most_shared_beside_l1 = 163 * 1024;
// An activation's gradient needs the registers of further columns.
constexpr int most_columns_beside_saved = 128;
constexpr int most_prologue_channels = 4096;

struct PointwiseLayout {
  PointwiseShape shape;
  PointwiseArguments arguments;
  CostEstimate estimate;
  std::optional<TileSpec> a_tiles;
  std::optional<TileSpec> b_tiles;
};

class PointwisePlan final : public Executable {
 public:
  PointwisePlan(Gpu& gpu, const Problem& problem, const Correlation& c,
                const PointwiseLayout& layout)
      : pass_(problem.pass()),
        dtype_(problem.dtype()),
        arguments_(layout.arguments),
        blocks_(static_cast<Index>(layout.estimate.blocks)),
        kernel_(
            gpu.load({"algorithms/pointwise/pointwise.cuh",
                      instance_of("pointwise", problem.dtype(), layout.shape), "PointwiseArguments",
                      pointwise_threads, 1, layout.shape.shared_bytes()})) {
    if (layout.a_tiles) map_a_ = gpu.mapper_for(*layout.a_tiles);
    if (layout.b_tiles) map_b_ = gpu.mapper_for(*layout.b_tiles);
    if (layout.shape.epilogue_kind.has_moments == 0) return;
    const bool is_by_sample = layout.shape.finishes_by_sample != 0;
    const Index tiles =
        is_by_sample ? arguments_.sample_tiles.value : blocks_ / arguments_.column_tiles.value;
    totals_.emplace(totals_of_sweep(gpu, c, is_by_sample ? c.out.image.batch : 1,
                                    tiles * pointwise_warpgroups));
  }

  std::size_t workspace_bytes() const override { return totals_ ? totals_->moment_bytes() : 0; }
  bool reads_residual() const override { return true; }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    PointwiseArguments arguments = arguments_;
    set_addresses(arguments, tensors, pass_, dtype_);
    if (map_a_) arguments.a_map = map_a_(arguments.a.data);
    if (map_b_) arguments.b_map = map_b_(arguments.b.data);
    set_addresses(arguments.prologue, tensors);
    set_addresses(arguments.saved, tensors, dtype_);
    if (totals_) arguments.moments = totals_->array_at(workspace);
    kernel_(blocks_, &arguments, stream);
    if (totals_) totals_->write(arguments.moments, tensors, stream);
  }

 private:
  Pass pass_;
  DType dtype_;
  PointwiseArguments arguments_;
  Index blocks_;
  Kernel kernel_;
  TensorMapper map_a_;
  TensorMapper map_b_;
  std::optional<MomentTotals> totals_;
};

bool tiles_by_sample(const Correlation& c) {
  return !c.is_gradient() && (c.block.is_per_sample || c.block.prologue_kind.is_per_sample != 0);
}

int sample_pixels_of(const Correlation& c, const Matrices& matrices) {
  return matrices.a.argument.walks[c.is_gradient() ? 1 : 0].count / c.in.image.batch;
}

struct PointwiseParams {
  int columns;
  int buffers;
};

class Pointwise final : public KernelFamilyOf<PointwiseParams, PointwiseLayout> {
 public:
  /// `inner` is the problem, or that with a copy of its filter.
  Pointwise(const Problem& problem, Problem inner, Correlation correlation, Matrices matrices,
            const GpuLimits& limits)
      : problem_(problem),
        inner_(std::move(inner)),
        c_(std::move(correlation)),
        matrices_(std::move(matrices)),
        limits_(limits) {}

  Naming naming() const override { return {"columns={},buffers={}"}; }

  std::vector<PointwiseParams> configs() const override {
    std::vector<PointwiseParams> all;
    for (const int most : {32, 64, 96, 128, 192, 256}) {
      const int columns = even_columns(all_columns(), most);
      all.push_back({columns, best_buffers(columns)});
    }
    return all;
  }

 private:
  bool is_gradient() const { return problem_.pass() == Pass::backward_filter; }
  int bytes() const { return int(size_of(problem_.dtype())); }
  int all_columns() const { return matrices_.b.argument.walks[0].count; }
  int depth() const { return panel_width / bytes(); }
  int all_rounds() const { return ceil_div(matrices_.a.argument.walks[1].count, depth()); }

  int tile_count(int columns) const {
    const int samples = tiles_by_sample(c_) ? c_.in.image.batch : 1;
    return ceil_div(all_columns(), columns) * samples *
           ceil_div(matrices_.a.argument.walks[0].count / samples, pointwise_rows);
  }

  /// As few as finish the jobs in as few turns.
  int blocks_for(int jobs) const { return ceil_div(jobs, ceil_div(jobs, limits_.multiprocessors)); }

  /// So many that each meets the same columns in all its jobs.
  int blocks_that_keep_b(int columns) const {
    return round_up(blocks_for(tile_count(columns)), ceil_div(all_columns(), columns));
  }

  int blocks_of(const PointwiseShape& shape, int jobs) const {
    if (shape.kept_buffers == 0 && !shape.epilogue_kind.finishes_tiles()) return blocks_for(jobs);
    const int column_tiles = ceil_div(all_columns(), shape.columns);
    return std::min(blocks_that_keep_b(shape.columns),
                    limits_.multiprocessors / column_tiles * column_tiles);
  }

  bool has_short_rows(const MatrixView& view) const {
    return view.argument.walks[view.sheet.is_turned != 0 ? 0 : 1].count < depth();
  }

  std::optional<TileSpec> a_tiles() const {
    // Floats that are read across their rows need another swizzle.
    if (bytes() == 4 && matrices_.a.sheet.is_turned != 0) return std::nullopt;
    return tiles_of(matrices_.a, {pointwise_rows, depth()}, bytes());
  }

  std::optional<TileSpec> b_tiles(int columns) const {
    return tiles_of(matrices_.b, {columns, depth()}, bytes());
  }

  PointwiseShape shape_of(int columns, int buffers) const {
    const auto& [a, b, d, gaps] = matrices_;
    const bool keeps_b = !is_gradient() && all_rounds() <= buffers &&
                         blocks_that_keep_b(columns) <= limits_.multiprocessors;
    const PrologueKind& prologue = c_.block.prologue_kind;
    const bool has_table = !is_gradient() && prologue.coefficient_bytes != 0;
    // The filter gradient has no epilogue, and meets its beta where the partials are added up.
    PointwiseShape shape{.a = a.sheet,
                         .b = b.sheet,
                         .d = d.sheet,
                         .columns = columns,
                         .buffers = buffers,
                         .kept_buffers = keeps_b ? all_rounds() : 0,
                         .has_gaps = gaps.empty() ? 0 : 1,
                         .epilogue_kind = c_.epilogue_kind(),
                         .prologue = prologue,
                         .prologue_channels = has_table ? all_rounds() * depth() : 0,
                         .finishes_by_sample = c_.block.is_per_sample ? 1 : 0};
    shape.a.is_mapped = a_tiles() ? 1 : 0;
    shape.b.is_mapped = b_tiles(columns) ? 1 : 0;
    shape.a.uses_l1 = has_short_rows(a) ? 1 : 0;
    shape.b.uses_l1 = has_short_rows(b) ? 1 : 0;
    return shape;
  }

  int best_buffers(int columns) const {
    const int room = is_narrow(matrices_.a.sheet, bytes()) || is_narrow(matrices_.b.sheet, bytes())
                         ? most_shared_beside_l1
                         : limits_.shared_bytes_per_block;
    // Short jobs mostly write, and loads that run far ahead slow their stores down.
    const int rounds = is_gradient() ? most_pointwise_buffers : all_rounds();
    int buffers = std::clamp(rounds, 3, most_pointwise_buffers);
    if (rounds == 1 && columns > 128) buffers = 2;
    if (rounds == 2) buffers = 4;
    // A short sum fills so little of a buffer that more of them have to be on their way.
    const int sum = matrices_.a.argument.walks[1].count;
    if (rounds == 1 && 2 * sum <= depth())
      buffers = std::min(3 * depth() / sum, most_pointwise_buffers);
    while (buffers > 2 && shape_of(columns, buffers).shared_bytes() > room) --buffers;
    return buffers;
  }

  std::optional<PointwiseLayout> layout_of(const PointwiseParams& params) const override {
    if (params.columns % 8 != 0 || params.columns > most_pointwise_columns || params.buffers < 2 ||
        params.buffers > most_pointwise_buffers) {
      return std::nullopt;
    }
    PointwiseLayout layout{shape_of(params.columns, params.buffers),
                           begin_arguments(),
                           {},
                           a_tiles(),
                           b_tiles(params.columns)};
    const PointwiseShape& shape = layout.shape;
    PointwiseArguments& arguments = layout.arguments;
    if (shape.shared_bytes() > limits_.shared_bytes_per_block ||
        (shape.epilogue_kind.saved_tensors != 0 && shape.columns > most_columns_beside_saved)) {
      return std::nullopt;
    }

    const int column_tiles = ceil_div(all_columns(), shape.columns);
    const int tiles = tile_count(shape.columns);
    const int most_splits =
        is_gradient() ? std::min(limits_.multiprocessors / tiles, all_rounds() / least_split_rounds)
                      : 1;
    const int rounds = ceil_div(all_rounds(), std::max(most_splits, 1));
    const int splits = ceil_div(all_rounds(), rounds);
    const int blocks = blocks_of(shape, tiles * splits);
    if (blocks == 0) return std::nullopt;
    const int turns = ceil_div(tiles * splits, blocks);
    arguments.column_tiles = divisor_of(column_tiles);
    arguments.row_tiles = divisor_of(tiles / column_tiles);
    arguments.jobs = tiles * splits;
    arguments.split_depth = rounds * depth();
    double other_seconds = inner_ == problem_ ? 0 : launch_seconds;
    if (splits > 1 || (is_gradient() && problem_.options().beta != 0)) {
      write_partials(layout);
      other_seconds = packing_seconds(4.0 * splits * double(arguments.partial_stride), limits_) / 2;
    }
    layout.estimate = {double(blocks),
                       {pointwise_threads, pointwise_registers, shape.shared_bytes()},
                       Cost{.trips = 2} + turns * job_cost(shape, rounds, bytes()),
                       other_seconds,
                       splits};
    return layout;
  }

  PointwiseArguments begin_arguments() const {
    PointwiseArguments arguments = arguments_of(problem_, matrices_);
    const int sample_pixels = sample_pixels_of(c_, matrices_);
    arguments.sample_pixels = divisor_of(sample_pixels);
    arguments.sample_tiles = divisor_of(ceil_div(sample_pixels, pointwise_rows));
    arguments.prologue = c_.block.prologue;
    arguments.saved = c_.block.arguments.saved;
    arguments.gap_count = int(matrices_.gaps.size());
    std::ranges::copy(matrices_.gaps, arguments.gaps);
    return arguments;
  }

  void write_partials(PointwiseLayout& layout) const {
    const MatrixView partial =
        std::get<Matrices>(offer_matrices(with_filter(problem_, packed_like(problem_.w())))).d;
    layout.shape.writes_partials = 1;
    layout.shape.d = partial.sheet;
    layout.shape.d.run = std::min(partial.sheet.run, 4);
    layout.arguments.d = partial.argument;
    layout.arguments.alpha = 1;
    layout.arguments.partial_stride = partial_stride_of(problem_);
  }

  ExecutablePtr plan_layout(Gpu& gpu, const PointwiseLayout& layout) const override {
    ExecutablePtr plan = std::make_shared<PointwisePlan>(gpu, inner_, c_, layout);
    if (layout.shape.writes_partials != 0)
      return plan_partials(gpu, problem_, layout.estimate.splits, plan);
    return after_filter_copy(gpu, problem_, inner_, with_borders(gpu, inner_, plan));
  }

  const Problem& problem_;
  Problem inner_;
  Correlation c_;
  Matrices matrices_;
  GpuLimits limits_;
};

// Empty if it takes the block.
std::string refusal_of_block(const Problem& problem, const Correlation& c,
                             const Matrices& matrices) {
  const PrologueKind& prologue = c.block.prologue_kind;
  const int pixels = sample_pixels_of(c, matrices);
  const auto cuts_runs = [&](const Sheet& sheet) {
    return sheet.is_turned != 0 && pixels % sheet.run != 0;
  };
  if (tiles_by_sample(c) && (cuts_runs(matrices.a.sheet) || cuts_runs(matrices.d.sheet)))
    return "it tells samples apart only between whole runs of pixels";
  if (const int fragment = 32 / c.element_bytes(); c.is_gradient() && prologue.is_per_sample != 0 &&
                                                   c.in.image.batch > 1 && pixels % fragment != 0)
    return fmt::format("its gradient tells samples apart if their pixels are a multiple of {}",
                       fragment);
  const int inputs = matrices.a.argument.walks[c.is_gradient() ? 0 : 1].count;
  if (prologue.coefficient_bytes != 0 && (inputs != c.fan_in || inputs > most_prologue_channels))
    return fmt::format("its input scale and shift are for up to {} channels under one tap",
                       most_prologue_channels);
  const TensorDesc& out = problem.output();
  const Sheet& d = matrices.d.sheet;
  const bool has_whole_runs =
      d.is_turned == 0 && std::min(d.run, c.block.most_out_run) * c.element_bytes() == 16;
  if (c.epilogue_kind().finishes_tiles() &&
      (!has_whole_runs || !is_packed(out, Layout::nhwc) ||
       matrices.d.argument.walks[0].count != out.element_count() / out.shape[1])) {
    return "it gives sums and gradients only to each pixel of packed nhwc, in aligned runs of 16 "
           "bytes";
  }
  return "";
}

FamilyOffer pointwise_for(const Problem& problem, const GpuLimits& limits) {
  const CorrelationOffer correlation = offer_product(problem, limits);
  const auto* c = std::get_if<Correlation>(&correlation);
  if (c == nullptr) return std::get<std::string>(correlation);
  const Problem inner = with_loadable_filter(problem);
  auto offered = offer_matrices(inner);
  auto* matrices = std::get_if<Matrices>(&offered);
  if (matrices == nullptr) return std::get<std::string>(offered);
  if (c->pass == Pass::backward_data && (problem.bias() || has(problem, Operand::scale)) &&
      problem.x().element_count() != problem.y().element_count() / c->fan_in * c->fan_out)
    return "its strided backward-data has no bias or scale";
  if (std::string reason = refusal_of_block(problem, *c, *matrices); !reason.empty()) return reason;
  if (std::string reason = refusal_to_load(*matrices, c->element_bytes()); !reason.empty())
    return reason;
  return std::make_unique<Pointwise>(problem, inner, *c, std::move(*matrices), limits);
}

}  // namespace

std::unique_ptr<const Algorithm> make_pointwise(Gpu& gpu) {
  return std::make_unique<RankedAlgorithm>(gpu, "pointwise", pointwise_for,
                                           BlockParts{.input_activation = true,
                                                      .input_affine = true,
                                                      .scale = true,
                                                      .statistics = true,
                                                      .activation_gradient = true,
                                                      .wide_bias = true});
}

}  // namespace faltung::cuda
