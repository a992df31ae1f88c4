// The words for enumerations, shared by printing and parsing.
#pragma once

#include <array>
#include <string_view>

#include "faltung/problem.hpp"
#include "problem/operands.hpp"

namespace faltung {

// Each list is in the order of its enumeration.
inline constexpr std::array<std::string_view, 4> dtype_names{"f64", "f32", "f16", "bf16"};
inline constexpr std::array<std::string_view, 5> layout_names{"nchw", "nhwc", "oihw", "ohwi",
                                                              "hwio"};
inline constexpr std::array<std::string_view, 4> pass_names{"forward", "backward_data",
                                                            "backward_filter", "backward_bias"};
inline constexpr std::array<std::string_view, operand_count> operand_names{
    "x",           "w",          "y",          "bias",        "x2",          "input_scale",
    "input_shift", "scale",      "addend",     "norm_scale",  "norm_shift",  "mean",
    "variance",    "saved",      "saved_mean", "saved_scale", "saved_shift", "preactivation",
    "sum",         "product_sum"};
inline constexpr std::array<std::string_view, 4> gradient_names{"dx", "dw", "dy", "db"};

std::string_view to_string(Layout layout);
std::string_view to_string(Activation activation);
std::string_view to_string(Operand operand);

/// What the caller knows an operand as in a pass: "dy" rather than "y" in the backward ones.
constexpr std::string_view name_in(Pass pass, Operand operand) {
  const bool is_gradient =
      pass != Pass::forward && (operand == Operand::y || operand == output_of(pass) ||
                                (operand == Operand::bias && pass == Pass::backward_filter));
  const auto place = static_cast<std::size_t>(operand);
  return is_gradient ? gradient_names[place] : operand_names[place];
}

}  // namespace faltung
