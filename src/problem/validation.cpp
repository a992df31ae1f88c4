#include "problem/validation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "problem/overlap.hpp"

namespace faltung {
namespace {

// Far above any memory, and low enough that sums of a few byte offsets cannot wrap.
constexpr std::int64_t most_elements = std::int64_t{1} << 56;
constexpr std::int64_t most_per_axis = std::numeric_limits<std::int32_t>::max();

void check_extent(std::string_view name, const TensorDesc& desc) {
  // In floating point, which cannot wrap. Empty axes count as 1, to bound every partial product.
  double elements = 1;
  double reach = 0;
  for (int axis = 0; axis < desc.shape.size(); ++axis) {
    const auto size = static_cast<double>(std::max<std::int64_t>(desc.shape[axis], 1));
    elements *= size;
    reach += (size - 1) * std::abs(static_cast<double>(desc.strides[axis]));
  }
  if (std::max(elements, reach) > static_cast<double>(most_elements)) {
    reject("{} has shape {} and strides {}, expected at most 2^56 elements from first to last",
           name, to_string(desc.shape), to_string(desc.strides));
  }
}

void check_residual(const Problem& problem, const Tensors& tensors) {
  const TensorDesc& output = problem.output();
  if (problem.pass() > Pass::backward_data || problem.options().beta == 0) {
    reject("got a residual for {} with beta={}, expected forward or backward_data with a beta",
           to_string(problem.pass()), problem.options().beta);
  }
  if (const Reach reach = reach_of(output);
      reach.begin != 0 || reach.end != output.element_count()) {
    reject("got a residual for an output with strides {}, expected positive ones without gaps",
           to_string(output.strides));
  }
  check_address("the residual", tensors.residual, output);
  for (const OperandEntry& entry : problem.operands()) {
    const void* written = entry.is_written() ? tensors.address_of(entry) : nullptr;
    if (written == nullptr || (entry.role == Role::output && written == tensors.residual)) continue;
    if (overlap(tensors.residual, output, written, entry.desc))
      reject("the residual overlaps the output, expected the same memory or separate memory");
  }
}

}  // namespace

void check_pass(Pass pass) {
  if (static_cast<std::size_t>(pass) >= pass_names.size())
    reject("pass is number {}, expected one of the four passes", static_cast<int>(pass));
}

void check_address(std::string_view name, const void* address, const TensorDesc& desc) {
  const auto bits = reinterpret_cast<std::uintptr_t>(address);
  const bool is_aligned = (bits & (desc.alignment - 1U)) == 0;
  if ((address != nullptr && is_aligned) || desc.element_count() == 0) return;
  if (address == nullptr) {
    reject("{} is null, expected the address of a {} tensor", name, to_string(desc.shape));
  }
  reject("{} is aligned to {} bytes, expected {} as its description says", name,
         std::uintptr_t{1} << std::countr_zero(bits), desc.alignment);
}

void check_tensor(std::string_view name, TensorDesc& desc, int least_rank, int most_rank) {
  const int rank = desc.shape.size();
  if (static_cast<std::size_t>(desc.dtype) >= dtype_names.size()) {
    reject("{} has type number {}, expected f64, f32, f16 or bf16", name,
           static_cast<int>(desc.dtype));
  }
  if (rank < least_rank || rank > most_rank) {
    reject("{} has {} axes ({}), expected {}", name, rank, to_string(desc.shape),
           least_rank == most_rank ? fmt::format("{}", least_rank)
                                   : fmt::format("{} to {}", least_rank, most_rank));
  }
  if (desc.strides.size() != rank) {
    reject("{} has {} strides, expected one for each of its {} axes", name, desc.strides.size(),
           rank);
  }
  if (std::ranges::any_of(desc.shape, [](std::int64_t size) { return size < 0; })) {
    reject("{} has shape {}, expected no negative size", name, to_string(desc.shape));
  }
  check_extent(name, desc);
  const auto element_size = static_cast<int>(size_of(desc.dtype));
  if (desc.alignment < element_size || !std::has_single_bit(unsigned(desc.alignment))) {
    reject("{} is aligned to {} bytes, expected a power of two that is at least {} for {}", name,
           desc.alignment, element_size, to_string(desc.dtype));
  }
  desc.alignment = std::min(desc.alignment, TensorDesc::full_alignment);
}

void expect_tensor(std::string_view name, const TensorDesc& desc, DType dtype, const Dims& shape) {
  if (desc.dtype != dtype) {
    reject("{} has type {}, expected {} like the other tensors", name, to_string(desc.dtype),
           to_string(dtype));
  }
  if (desc.shape != shape) {
    reject("{} has shape {}, expected {}", name, to_string(desc.shape), to_string(shape));
  }
}

void expect_bias(std::string_view name, const TensorDesc& bias, const TensorDesc& image) {
  const bool is_widened = bias.dtype == DType::f32 && size_of(image.dtype) == 2;
  expect_tensor(name, bias, is_widened ? DType::f32 : image.dtype, image.shape[1]);
}

void expect_filter(std::string_view name, const TensorDesc& filter, std::string_view image_name,
                   const TensorDesc& image) {
  if (filter.shape.size() != image.shape.size()) {
    reject("{} has {} axes ({}), expected {} like {} ({})", name, filter.shape.size(),
           to_string(filter.shape), image.shape.size(), image_name, to_string(image.shape));
  }
  expect_tensor(name, filter, image.dtype, filter.shape);
  for (int axis = 2; axis < image.shape.size(); ++axis) {
    if (filter.shape[axis] == 0 || image.shape[axis] == 0) {
      const bool in_filter = filter.shape[axis] == 0;
      reject("{} has shape {}, expected a size of at least 1 on each spatial axis",
             in_filter ? name : image_name, to_string(in_filter ? filter.shape : image.shape));
    }
  }
}

void spell_out(std::string_view name, Dims& values, int axes, std::int64_t least) {
  if (values.size() != 1 && values.size() != axes) {
    reject("{} has {} values ({}), expected one, or one for each of the {} spatial axes", name,
           values.size(), to_string(values), axes);
  }
  for (const std::int64_t value : values) {
    if (value < least || value > most_per_axis) {
      reject("{} is {}, expected values from {} to {}", name, to_string(values), least,
             most_per_axis);
    }
  }
  while (values.size() < axes) values.push_back(values[0]);
}

void resolve_operations(Pass pass, Options& options) {
  if (!std::isfinite(options.alpha) || !std::isfinite(options.beta)) {
    reject("alpha is {} and beta is {}, expected finite numbers", options.alpha, options.beta);
  }
  const auto check = [&](std::string_view name, Activation activation, double& slope,
                         bool is_allowed) {
    if (static_cast<std::size_t>(activation) >= std::size(activation_names)) {
      reject("{} is number {}, expected one of {}", name, static_cast<int>(activation),
             fmt::join(activation_names, ", "));
    }
    if (activation != Activation::none && !is_allowed)
      reject("{} got {} {}, expected none", to_string(pass), name, to_string(activation));
    if (activation != Activation::leaky_relu) slope = default_slope;
    if (!(std::abs(slope) <= 1)) reject("the slope of {} is {}, expected -1 to 1", name, slope);
  };
  check("activation", options.activation, options.slope,
        pass == Pass::forward || pass == Pass::backward_data);
  check("input_activation", options.prologue.activation, options.prologue.slope,
        pass != Pass::backward_bias);
  if (pass <= Pass::backward_data) return;
  if (options.norm.kind != NormKind::none)
    reject("{} got a norm, expected it only with forward or backward_data", to_string(pass));
  options.norm = {};
}

void check_apart(const Problem& problem, const Tensors& tensors, const Problem& other,
                 const Tensors& others) {
  for (const OperandEntry& written : problem.operands()) {
    if (!written.is_written()) continue;
    for (const OperandEntry& entry : other.operands()) {
      const void* address = others.address_of(entry);
      if (&entry == &written || address == nullptr ||
          !overlap(tensors.address_of(written), written.desc, address, entry.desc)) {
        continue;
      }
      reject("the output {} overlaps the {} {}, expected separate memory",
             name_in(problem.pass(), written.operand), entry.is_written() ? "output" : "input",
             name_in(other.pass(), entry.operand));
    }
  }
}

void check_tensors(const Problem& problem, const Tensors& tensors, bool has_own_filter) {
  if (has_own_filter && tensors.w != nullptr)
    reject("w has an address, expected none: the plan has its own filter");
  // Quietly dropping these would be a wrong result; a spare x or w is harmless.
  if (tensors.bias != nullptr && !reads(problem, Operand::bias))
    reject("bias has an address, expected none: the problem was made without a bias to add");
  if (tensors.db != nullptr && !block_parts(problem).bias_gradient)
    reject("db has an address, expected none: the problem was made without that side output");
  for (auto place = std::size_t(Operand::x2); place < operand_count; ++place) {
    const auto operand = static_cast<Operand>(place);
    const void* address = is_summary(operand) ? tensors.*output_slot({operand, Role::side_output})
                                              : tensors.*input_slot(operand);
    if (address != nullptr && !has(problem, operand))
      reject("{} has an address, expected none: the problem was made without it",
             to_string(operand));
  }
  for (const OperandEntry& entry : problem.operands()) {
    if (entry.operand == Operand::w && has_own_filter) continue;
    check_address(name_in(problem.pass(), entry.operand), tensors.address_of(entry), entry.desc);
  }
  check_apart(problem, tensors, problem, tensors);
  if (tensors.residual != nullptr) check_residual(problem, tensors);
}

}  // namespace faltung
