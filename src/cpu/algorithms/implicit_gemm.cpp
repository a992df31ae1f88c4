// All three passes as blocked matrix products, split into tasks for the threads.
#include <fmt/core.h>

#include <cmath>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/algorithms/lowering.hpp"
#include "cpu/kernels/multiply.hpp"
#include "cpu/tiling/correlation.hpp"
#include "cpu/tiling/costs.hpp"
#include "cpu/tiling/tasks.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung::cpu {
namespace {

constexpr double most_products = 4096;

struct Tiling {
  Product product;
  Index task_rows;
  Index task_columns;

  Index row_tasks() const { return ceil_div(product.out.rows.size(), task_rows); }
  Index column_tasks() const { return ceil_div(product.out.columns.size(), task_columns); }
  Index tasks() const { return product.groups * row_tasks() * column_tasks(); }

  GemmTask task(Index number) const {
    const Index column = number % column_tasks() * task_columns;
    const Index row = number / column_tasks() % row_tasks() * task_rows;
    return {number / column_tasks() / row_tasks(),
            {row, std::min(task_rows, product.out.rows.size() - row)},
            {column, std::min(task_columns, product.out.columns.size() - column)}};
  }
};

// Large tasks gather less per multiply-add; small ones keep all threads busy to the end.
Tiling choose_tiling(const Product& product, Index tile_columns, Index most_columns, int threads) {
  // Gathering an element costs about as much as this many multiply-adds.
  constexpr double gather_cost = 12;
  const Index rows = product.out.rows.size();
  const Index columns = product.out.columns.size();
  Tiling best{product, 0, 0};
  double least_cost = 0;
  for (Index more_rows = 0; more_rows < threads; ++more_rows) {
    for (Index more_columns = 0; more_columns < threads; ++more_columns) {
      const Index row_tasks = ceil_div(rows, most_task_rows) + more_rows;
      const Index column_tasks = ceil_div(columns, most_columns) + more_columns;
      const Index height = round_up(ceil_div(rows, row_tasks), tile_rows);
      const Index width = round_up(ceil_div(columns, column_tasks), tile_columns);
      const Index tasks = product.groups * ceil_div(rows, height) * ceil_div(columns, width);
      const double cost = static_cast<double>(ceil_div<Index>(tasks, threads)) *
                          (double(height * width) + gather_cost * double(height + width));
      if (best.task_rows == 0 || cost < least_cost) {
        best.task_rows = height;
        best.task_columns = width;
        least_cost = cost;
      }
    }
  }
  return best;
}

// A view works out offsets for positions in the padding too, before it finds that they are zeros.
bool offsets_fit(const Problem& problem) {
  const Geometry g = geometry_of(problem);
  double reach = 0;
  for (int axis = 0; axis < 3; ++axis) {
    const SpatialAxis& a = g.axes[axis];
    const double positions = std::abs(double(a.pad)) + double(a.in) +
                             double(a.out) * double(a.stride) + double(a.taps) * double(a.dilation);
    reach += positions * double(std::max({std::abs(g.x.space[axis]), std::abs(g.w.space[axis]),
                                          std::abs(g.y.space[axis]), Index{1}}));
  }
  return reach < 0x1p59;
}

// The tasks' multiply-adds, with vectors rounded up, and each factor gathered once for each task.
double likely_cycles(const Problem& problem, bool lanes_along_patches) {
  const auto lanes = static_cast<double>(multiply_kernels(problem.dtype()).lanes);
  const Index real_bytes = real_bytes_of(problem.dtype());
  const auto cycles_to_gather = [&](const MatrixView& view) {
    double run = 1;
    for (const IndexSpace* space : {&view.rows, &view.columns}) {
      if (std::abs(space->fastest().stride) == 1)
        run = std::max(run, double(space->fastest().extent));
    }
    return double(view.rows.size()) * double(view.columns.size()) * (0.3 + 3 / std::sqrt(run));
  };
  double cycles = 0;
  for (const Product& lowered : lower_to_products(problem)) {
    const Product product = lanes_along_patches ? lowered.transposed() : lowered;
    const Index rows = product.out.rows.size();
    const Index columns = product.out.columns.size();
    cycles += double(product.groups) *
              (cycles_to_multiply(double(rows), std::ceil(double(columns) / lanes),
                                  double(product.left.columns.size())) +
               cycles_to_gather(product.left) *
                   double(ceil_div(columns * real_bytes, most_task_row_bytes)) +
               cycles_to_gather(product.right) * double(ceil_div(rows, most_task_rows)) +
               cycles_to_gather(product.out));
  }
  return cycles / threads_for(problem);
}

class GemmPlan final : public Executable {
 public:
  GemmPlan(const Problem& problem, bool lanes_along_patches)
      : team_{threads_for(problem)},
        left_(problem.pass() == Pass::backward_data ? Operand::y : Operand::x),
        right_(problem.pass() == Pass::backward_filter ? Operand::y : Operand::w) {
    const GemmKernel kernel = gemm_kernel();
    run_task_ = kernel.run[static_cast<std::size_t>(problem.dtype())];
    const Index real_bytes = real_bytes_of(problem.dtype());
    std::size_t scratch_bytes = 0;
    if (lanes_along_patches) std::swap(left_, right_);
    for (const Product& product : lower_to_products(problem)) {
      const Tiling& tiling = tilings_.emplace_back(choose_tiling(
          lanes_along_patches ? product.transposed() : product, kernel.tile_row_bytes / real_bytes,
          most_task_row_bytes / real_bytes, team_.threads));
      ends_.push_back((ends_.empty() ? 0 : ends_.back()) + tiling.tasks());
      scratch_bytes = std::max(
          scratch_bytes, kernel.scratch_bytes(tiling.task_rows, tiling.task_columns * real_bytes,
                                              product.left.columns.size()));
    }
    team_.own.reserve(double(scratch_bytes), 1);
  }

  std::size_t workspace_bytes() const override { return team_.workspace_bytes(); }

  void run(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const ProductData data{tensors.*input_slot(left_), tensors.*input_slot(right_), tensors.bias,
                           tensors.out};
    team_.for_each_task(ends_.back(), workspace, [&](Index number, void* scratch) {
      const auto end = std::ranges::upper_bound(ends_, number);
      const Tiling& tiling = tilings_[end - ends_.begin()];
      run_task_(tiling.product, data, tiling.task(number - (*end - tiling.tasks())), scratch);
    });
  }

 private:
  Team team_;
  Operand left_;
  Operand right_;
  decltype(GemmKernel::run)::value_type run_task_;
  std::vector<Tiling> tilings_;
  // The tasks of each product and those before it.
  std::vector<Index> ends_;
};

class ImplicitGemm final : public Algorithm {
 public:
  std::string_view name() const override { return "implicit_gemm"; }
  std::string version() const override {
    return version_with({"cpu/algorithms/implicit_gemm", "cpu/algorithms/lowering"});
  }

  Offer make_offer(const Problem& problem) const override {
    if (const auto reason = refusal_to_convolve(problem)) return refuse(*reason);
    if (const double phases = count_phases(problem);
        phases > most_products && !scatters_patches(problem)) {
      return refuse(fmt::format("the stride has {} phases, more than {}", phases, most_products));
    }
    if (!offsets_fit(problem)) return refuse("offsets into the padding would not fit 64 bits");
    Offer offer{{{"lanes=channels", {0}}, {"lanes=patches", {1}}}};
    if (nearest_layout(problem.y()) == Layout::nchw) std::swap(offer.configs[0], offer.configs[1]);
    for (double handicap = 1; Config& config : offer.configs) {
      config = estimated(config, handicap * likely_cycles(problem, config.parameters[0] != 0));
      handicap = 1.1;
    }
    return offer;
  }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& /*parts*/) const override {
    return std::make_shared<GemmPlan>(problem, config.parameters.at(0) != 0);
  }
};

}  // namespace

std::unique_ptr<const Algorithm> make_implicit_gemm() { return std::make_unique<ImplicitGemm>(); }

}  // namespace faltung::cpu
