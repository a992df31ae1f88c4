// Helpers for code that walks a problem's table of operands, and names none of them.
#pragma once

#include <array>
#include <optional>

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

/// The side outputs that sum up the output. They take no alpha and no beta.
constexpr bool is_summary(Operand operand) {
  return operand == Operand::mean || operand == Operand::variance || operand >= Operand::sum;
}

/// Those that are f32 whatever the type of the factors.
constexpr bool is_always_f32(Operand operand) {
  return operand >= Operand::mean && operand != Operand::saved && operand != Operand::preactivation;
}

/// Those of an epilogue that have the shape of the output.
constexpr bool is_like_output(Operand operand) {
  return operand == Operand::addend || operand == Operand::saved ||
         operand == Operand::preactivation;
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

inline bool has(const Problem& problem, Operand operand) {
  return problem.find(operand) != nullptr;
}

/// The parts of a block, besides alpha, beta, the bias and the activation. They describe what a
/// problem has, and what an algorithm takes.
struct BlockParts {
  bool input_activation = false;
  bool padding_mode = false;
  /// Upsampling or a join.
  bool gather = false;
  /// The input scale or shift.
  bool input_affine = false;
  bool scale = false;
  bool addend = false;
  bool norm = false;
  bool statistics = false;
  /// With its sums, if it has them.
  bool activation_gradient = false;
  /// Beside the filter's gradient.
  bool bias_gradient = false;
  /// A bias gradient of another type than the factors.
  bool mixed_types = false;
  /// A bias to add that is f32, where the factors have a half type.
  bool wide_bias = false;

  /// Whether a pixel of the image is more than a function of the same one in x.
  bool reshapes_image() const { return padding_mode || gather || input_affine; }
  bool has_prologue() const { return input_activation || reshapes_image(); }
  /// Those after which a half type may have rounded a sum twice.
  bool extends_epilogue() const {
    return scale || wide_bias || addend || norm || activation_gradient;
  }
  bool operator==(const BlockParts&) const = default;
};

BlockParts block_parts(const Problem& problem);

Operands operands_of(const Problem& problem);

/// For any operand but x and w, which a problem cannot lack.
std::optional<TensorDesc>& optional_operand(Operands& operands, Operand operand);
const std::optional<TensorDesc>& optional_operand(const Operands& operands, Operand operand);

void set_operand(Operands& operands, Operand operand, const TensorDesc& desc);

/// The member of Tensors that holds an operand when it is an input.
constexpr const void* Tensors::* input_slot(Operand operand) {
  constexpr std::array slots{&Tensors::x,           &Tensors::w,         &Tensors::dy,
                             &Tensors::bias,        &Tensors::x2,        &Tensors::input_scale,
                             &Tensors::input_shift, &Tensors::scale,     &Tensors::addend,
                             &Tensors::norm_scale,  &Tensors::norm_shift};
  constexpr std::array saved_slots{&Tensors::saved, &Tensors::saved_mean, &Tensors::saved_scale,
                                   &Tensors::saved_shift, &Tensors::preactivation};
  const auto place = static_cast<std::size_t>(operand);
  return operand < Operand::saved ? slots[place] : saved_slots[place - std::size_t(Operand::saved)];
}

/// The same when it is written.
constexpr void* Tensors::* output_slot(const OperandEntry& entry) {
  if (entry.role == Role::output) return &Tensors::out;
  if (entry.operand == Operand::bias) return &Tensors::db;
  if (entry.operand >= Operand::sum)
    return entry.operand == Operand::sum ? &Tensors::sum : &Tensors::product_sum;
  return entry.operand == Operand::mean ? &Tensors::mean : &Tensors::variance;
}

inline std::optional<TensorDesc> desc_of(const Problem& problem, Operand operand) {
  const TensorDesc* desc = find_operand(problem, operand);
  return desc == nullptr ? std::nullopt : std::optional(*desc);
}

/// As in ImageStatistics.
inline std::int64_t statistics_groups(const TensorDesc& mean) {
  return mean.shape.size() == 2 ? mean.shape[1] : 0;
}

/// The same for the sums of a norm's gradient.
inline std::int64_t groups_of_summaries(const Problem& problem) {
  const TensorDesc* first = find_operand(problem, Operand::mean);
  if (first == nullptr) first = find_operand(problem, Operand::sum);
  return first == nullptr ? 0 : statistics_groups(*first);
}

/// The bytes of all operands, each counted once.
inline double operand_bytes(const Problem& problem) {
  double bytes = 0;
  for (const OperandEntry& entry : problem.operands())
    bytes += double(entry.desc.element_count()) * double(size_of(entry.desc.dtype));
  return bytes;
}

/// Of a problem with a bias gradient, the one that writes this one of the outputs alone.
Problem problem_for(const Problem& problem, const OperandEntry& written);

}  // namespace faltung
