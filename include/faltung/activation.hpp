// The activations that prologues and epilogues apply. GPU kernels include this header too, so it
// includes nothing.
#pragma once

namespace faltung {

/// Each is as in PyTorch. `gelu` is the exact one, by the error function.
enum class Activation : unsigned char {
  none,
  relu,
  gelu,
  silu,
  leaky_relu,
  relu6,
  hardswish,
  gelu_tanh,
  sigmoid,
  hardsigmoid,
};

/// In the order of the enumeration.
inline constexpr const char* activation_names[] = {
    "none",  "relu",      "gelu",      "silu",    "leaky_relu",
    "relu6", "hardswish", "gelu_tanh", "sigmoid", "hardsigmoid"};

/// Of `leaky_relu`, below zero.
inline constexpr double default_slope = 0.01;

/// Whether it turns 0 into 0.
constexpr bool keeps_zero(Activation activation) {
  return activation != Activation::sigmoid && activation != Activation::hardsigmoid;
}

/// Whether it turns integers into integers.
constexpr bool keeps_integers(Activation activation) {
  return activation == Activation::none || activation == Activation::relu ||
         activation == Activation::relu6;
}

}  // namespace faltung
