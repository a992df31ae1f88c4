// Which operands a pass reads and writes, so that code can loop over them instead of over passes.
#pragma once

#include <array>

#include "faltung/problem.hpp"

namespace faltung {

inline constexpr std::array<Operand, 4> all_operands{Operand::x, Operand::w, Operand::y,
                                                     Operand::bias};

constexpr Operand output_of(Pass pass) {
  constexpr std::array outputs{Operand::y, Operand::x, Operand::w, Operand::bias};
  return outputs[static_cast<std::size_t>(pass)];
}

/// Null when the problem has no such operand.
inline const TensorDesc* find_operand(const Problem& problem, Operand operand) {
  if (operand == Operand::y) return &problem.y();
  if (operand == Operand::bias) {
    const auto& bias = problem.bias();
    return bias ? &*bias : nullptr;
  }
  if (problem.pass() == Pass::backward_bias) return nullptr;
  return operand == Operand::x ? &problem.x() : &problem.w();
}

inline bool reads(const Problem& problem, Operand operand) {
  return operand != output_of(problem.pass()) && find_operand(problem, operand) != nullptr;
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
  double elements = 0;
  for (const Operand operand : all_operands) {
    if (const TensorDesc* desc = find_operand(problem, operand)) {
      elements += static_cast<double>(desc->element_count());
    }
  }
  return elements * static_cast<double>(size_of(problem.dtype()));
}

}  // namespace faltung
