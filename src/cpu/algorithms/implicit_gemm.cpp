// All three passes as blocked matrix products, split into tasks for the threads.
#include <fmt/core.h>
#include <omp.h>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/algorithms/lowering.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung::cpu {
namespace {

constexpr Index most_products = 4096;
// A thread with less work than this takes longer to wake than to finish.
constexpr double least_flops_per_thread = 2e5;
constexpr double likely_flops_per_thread = 5e10;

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

class GemmPlan final : public Executable {
 public:
  GemmPlan(const Problem& problem, bool lanes_along_patches)
      : threads_(static_cast<int>(std::clamp(problem.flops() / least_flops_per_thread, 1.0,
                                             static_cast<double>(omp_get_max_threads())))),
        left_(problem.pass() == Pass::backward_data ? Operand::y : Operand::x),
        right_(problem.pass() == Pass::backward_filter ? Operand::y : Operand::w) {
    const GemmKernel kernel = gemm_kernel();
    run_task_ = kernel.run[static_cast<std::size_t>(problem.dtype())];
    const Index real_bytes = problem.dtype() == DType::f64 ? sizeof(double) : sizeof(float);
    if (lanes_along_patches) std::swap(left_, right_);
    for (const Product& product : lower_to_products(problem)) {
      const Tiling& tiling = tilings_.emplace_back(choose_tiling(
          lanes_along_patches ? product.transposed() : product, kernel.tile_row_bytes / real_bytes,
          most_task_row_bytes / real_bytes, threads_));
      scratch_bytes_ = std::max(
          scratch_bytes_, kernel.scratch_bytes(tiling.task_rows, tiling.task_columns * real_bytes));
    }
  }

  std::size_t workspace_bytes() const override { return scratch_bytes_ * threads_; }

  void run(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const ProductData data{tensors.*input_slot(left_), tensors.*input_slot(right_), tensors.bias,
                           tensors.out};
    // OpenMP allocates for each team of one.
    if (threads_ == 1) {
      for (const Tiling& tiling : tilings_) {
        for (Index number = 0; number < tiling.tasks(); ++number) {
          run_task_(tiling.product, data, tiling.task(number), workspace);
        }
      }
      return;
    }
#pragma omp parallel num_threads(threads_)
    {
      void* scratch = static_cast<std::byte*>(workspace) + omp_get_thread_num() * scratch_bytes_;
      for (const Tiling& tiling : tilings_) {
#pragma omp for schedule(guided) nowait
        for (Index number = 0; number < tiling.tasks(); ++number) {
          run_task_(tiling.product, data, tiling.task(number), scratch);
        }
      }
    }
  }

 private:
  int threads_;
  Operand left_;
  Operand right_;
  decltype(GemmKernel::run)::value_type run_task_;
  std::vector<Tiling> tilings_;
  std::size_t scratch_bytes_ = 0;
};

class ImplicitGemm final : public Algorithm {
 public:
  std::string_view name() const override { return "implicit_gemm"; }

  Offer offer(const Problem& problem) const override {
    if (problem.pass() == Pass::backward_bias) return refuse("the pass is no convolution");
    if (is_empty(problem)) return refuse("the problem is empty");
    if (const Index phases = count_products(problem); phases > most_products) {
      return refuse(fmt::format("the stride has {} phases, more than {}", phases, most_products));
    }
    if (!offsets_fit(problem)) return refuse("offsets into the padding would not fit 64 bits");
    Offer offer{{{"lanes=channels", {0}}, {"lanes=patches", {1}}}};
    if (nearest_layout(problem.y()) == Layout::nchw) std::swap(offer.configs[0], offer.configs[1]);
    const double likely = 1e-6 + problem.flops() / likely_flops_per_thread / omp_get_max_threads();
    offer.configs[0].likely_seconds = likely;
    offer.configs[1].likely_seconds = 1.2 * likely;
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
