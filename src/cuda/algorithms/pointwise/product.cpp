#include "cuda/algorithms/pointwise/product.hpp"

#include <algorithm>

#include "algorithm/rewrites/staged_plan.hpp"
#include "algorithm/streaming.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/tiling/staging.hpp"
#include "problem/checked.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {

CorrelationOffer offer_product(const Problem& problem, const GpuLimits& limits) {
  CorrelationOffer offer = offer_correlation(problem);
  const auto* c = std::get_if<Correlation>(&offer);
  if (c == nullptr) return offer;
  if (limits.architecture != 90) return "it needs the tensor cores of sm_90";
  if (std::string reason = tensor_core_refusal(*c, limits); !reason.empty()) return reason;
  return offer;
}

Problem with_loadable_filter(const Problem& problem) {
  const bool is_turned = problem.pass() == Pass::backward_data && size_of(problem.dtype()) == 4;
  return is_turned ? with_turned_filter(problem) : problem;
}

ExecutablePtr after_filter_copy(Gpu& gpu, const Problem& problem, const Problem& inner,
                                ExecutablePtr plan) {
  if (inner == problem) return plan;
  return plan_staged(problem, inner, std::move(plan), std::bind_front(plan_copy, std::ref(gpu)));
}

int even_columns(int all_columns, int most) {
  // Tiles that meet inside a sector of memory are slow to write.
  const int tiles = ceil_div(all_columns, most);
  return round_up(ceil_div(all_columns, tiles), tiles == 1 ? 8 : 16);
}

bool is_narrow(const Sheet& sheet, int element_bytes) {
  return sheet.run * sheet.spread * element_bytes < 16;
}

std::string refusal_to_load(const Matrices& matrices, int element_bytes) {
  const auto copies = [&](const Sheet& sheet) {
    return sheet.run * sheet.spread * element_bytes >= 4;
  };
  if (!copies(matrices.a.sheet) || !copies(matrices.b.sheet))
    return "its inputs must lie in aligned runs of four bytes";
  if (element_bytes == 4 && matrices.b.sheet.is_turned != 0)
    return "in f32, its second factor must be contiguous along the sum";
  return "";
}

Cost job_cost(const PointwiseShape& shape, int rounds, int element_bytes) {
  constexpr double warps = double{pointwise_threads} / warp_size;
  const auto slowness = [&](const Sheet& sheet) {
    if (sheet.is_mapped != 0) return 0.8;
    return is_narrow(sheet, element_bytes) ? 1.8 : 1.0;
  };
  const double multiplying =
      std::max(shape.columns, 64) * 4.0 + 100 + 40 * shape.prologue.instructions();
  const double b_bytes = shape.kept_buffers != 0 ? 0 : shape.b_bytes();
  const double loading = (shape.a_bytes() * slowness(shape.a) + b_bytes * slowness(shape.b)) / 40;
  const EpilogueKind& kind = shape.epilogue_kind;
  const int moved =
      shape.writes_partials != 0 ? 4 : element_bytes * (1 + kind.has_beta + kind.saved_tensors);
  const double writing = shape.columns * (moved * 5 * slowness(shape.d) + 2 * kind.has_moments) +
                         (shape.tiles_by_sample() ? 1200 : 400);
  return {.tensor_cycles = (rounds * std::max(multiplying, loading) + writing) / warps};
}

PointwiseArguments arguments_of(const Problem& problem, const Matrices& matrices) {
  PointwiseArguments arguments{};
  arguments.a = matrices.a.argument;
  arguments.b = matrices.b.argument;
  arguments.d = matrices.d.argument;
  arguments.bias_stride = geometry_of(problem).bias_stride;
  arguments.scale = coefficients_of(desc_of(problem, Operand::scale));
  arguments.alpha = float(problem.options().alpha);
  arguments.beta = float(problem.options().beta);
  arguments.slope = float(problem.options().slope);
  return arguments;
}

void set_addresses(PointwiseArguments& arguments, const Tensors& tensors, Pass pass, DType dtype) {
  arguments.a.data = pass == Pass::backward_data ? tensors.dy : tensors.x;
  arguments.b.data = pass == Pass::backward_filter ? tensors.dy : tensors.w;
  arguments.d.data = tensors.out;
  arguments.bias = tensors.bias;
  arguments.scale.data = tensors.scale;
  arguments.old_offset = old_offset_of(tensors, dtype);
}

}  // namespace faltung::cuda
