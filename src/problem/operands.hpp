// Helpers for code that walks a problem's table of operands, and names none of them.
#pragma once

#include <algorithm>
#include <array>

#include "faltung/problem.hpp"

namespace faltung {

constexpr Operand output_of(Pass pass) {
  constexpr std::array outputs{Operand::y, Operand::x, Operand::w, Operand::bias};
  return outputs[static_cast<std::size_t>(pass)];
}

/// The factor that a prologue applies to.
constexpr Operand image_of(Pass pass) {
  return pass == Pass::backward_data || pass == Pass::backward_bias ? Operand::y : Operand::x;
}

/// Null when the problem has no such operand.
inline const TensorDesc* find_operand(const Problem& problem, Operand operand) {
  const OperandEntry* entry = problem.find(operand);
  return entry == nullptr ? nullptr : &entry->desc;
}

inline bool reads(const Problem& problem, Operand operand) {
  const OperandEntry* entry = problem.find(operand);
  return entry != nullptr && !entry->is_written();
}

inline bool has_prologue(const Problem& problem) {
  return problem.options().prologue != Prologue{};
}

inline bool has_side_outputs(const Problem& problem) {
  return std::ranges::count(problem.operands(), Role::side_output, &OperandEntry::role) > 0;
}

/// Whether an operand has another type than the factors.
inline bool has_mixed_types(const Problem& problem) {
  return std::ranges::any_of(problem.operands(), [&](const OperandEntry& entry) {
    return entry.desc.dtype != problem.dtype();
  });
}

inline Operands operands_of(const Problem& problem) {
  return {problem.x(), problem.w(), problem.y(), problem.bias()};
}

inline void set_operand(Operands& operands, Operand operand, const TensorDesc& desc) {
  if (operand == Operand::x) operands.x = desc;
  if (operand == Operand::w) operands.w = desc;
  if (operand == Operand::y) operands.y = desc;
  if (operand == Operand::bias) operands.bias = desc;
}

/// The member of Tensors that holds an operand when it is an input.
constexpr const void* Tensors::* input_slot(Operand operand) {
  constexpr std::array slots{&Tensors::x, &Tensors::w, &Tensors::dy, &Tensors::bias};
  return slots[static_cast<std::size_t>(operand)];
}

/// The bytes of all operands, each counted once.
inline double operand_bytes(const Problem& problem) {
  double bytes = 0;
  for (const OperandEntry& entry : problem.operands())
    bytes += double(entry.desc.element_count()) * double(size_of(entry.desc.dtype));
  return bytes;
}

/// A problem that writes this one of the outputs alone.
inline Problem problem_for(const Problem& problem, const OperandEntry& written) {
  if (!has_side_outputs(problem)) return problem;
  Options options = problem.options();
  if (written.role == Role::output)
    return {problem.pass(), {problem.x(), problem.w(), problem.y()}, options};
  options.prologue = {};
  return Problem::backward_bias(problem.y(), written.desc, options);
}

}  // namespace faltung
