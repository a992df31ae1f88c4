// The activations that prologues and epilogues apply. GPU kernels include this header too, so it
// includes nothing.
#pragma once

namespace faltung {

/// GELU is the exact one, by the error function.
enum class Activation : unsigned char { none, relu, gelu, silu };

/// In the order of the enumeration.
inline constexpr const char* activation_names[] = {"none", "relu", "gelu", "silu"};

/// Whether it turns integers into integers.
constexpr bool keeps_integers(Activation activation) {
  return activation == Activation::none || activation == Activation::relu;
}

}  // namespace faltung
