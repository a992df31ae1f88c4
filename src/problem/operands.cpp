#include "problem/operands.hpp"

namespace faltung {
namespace {

// From Operand::y on.
constexpr std::array optional_members{&Operands::y,           &Operands::bias,
                                      &Operands::x2,          &Operands::input_scale,
                                      &Operands::input_shift, &Operands::scale,
                                      &Operands::addend,      &Operands::norm_scale,
                                      &Operands::norm_shift,  &Operands::mean,
                                      &Operands::variance,    &Operands::saved,
                                      &Operands::saved_mean,  &Operands::saved_scale,
                                      &Operands::saved_shift, &Operands::preactivation,
                                      &Operands::sum,         &Operands::product_sum};

constexpr auto member_of(Operand operand) {
  return optional_members.at(std::size_t(operand) - std::size_t(Operand::y));
}

}  // namespace

BlockParts block_parts(const Problem& problem) {
  const Options& options = problem.options();
  const OperandEntry* bias = problem.find(Operand::bias);
  const bool is_mixed = bias != nullptr && bias->desc.dtype != problem.dtype();
  return {.input_activation = options.prologue.activation != Activation::none,
          .padding_mode = options.prologue.padding_mode != PaddingMode::zeros,
          .gather = has(problem, Operand::x2) || options.prologue.upsample != Dims(1),
          .input_affine = has(problem, Operand::input_scale) || has(problem, Operand::input_shift),
          .scale = has(problem, Operand::scale),
          .addend = has(problem, Operand::addend),
          .norm = options.norm.kind != NormKind::none,
          .statistics = has(problem, Operand::mean),
          .activation_gradient = has(problem, Operand::saved),
          .bias_gradient = bias != nullptr && bias->role == Role::side_output,
          .mixed_types = is_mixed && bias->is_written(),
          .wide_bias = is_mixed && !bias->is_written()};
}

Operands operands_of(const Problem& problem) {
  Operands operands;
  for (const OperandEntry& entry : problem.operands())
    set_operand(operands, entry.operand, entry.desc);
  return operands;
}

std::optional<TensorDesc>& optional_operand(Operands& operands, Operand operand) {
  return operands.*member_of(operand);
}

const std::optional<TensorDesc>& optional_operand(const Operands& operands, Operand operand) {
  return operands.*member_of(operand);
}

void set_operand(Operands& operands, Operand operand, const TensorDesc& desc) {
  if (operand >= Operand::y) {
    optional_operand(operands, operand) = desc;
  } else {
    (operand == Operand::x ? operands.x : operands.w) = desc;
  }
}

Problem problem_for(const Problem& problem, const OperandEntry& written) {
  if (!block_parts(problem).bias_gradient) return problem;
  Options options = problem.options();
  if (written.role == Role::output) {
    Operands operands = operands_of(problem);
    operands.bias.reset();
    return {problem.pass(), operands, options};
  }
  options.prologue = {};
  return Problem::backward_bias(problem.y(), written.desc, options);
}

}  // namespace faltung
