// The operations of prologues and epilogues. Kernels call this or its vector form in
// activation-inl.hpp, and name no activation.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "problem/geometry.hpp"

namespace faltung::cpu {

/// The tanh form of GELU is x * sigmoid(x * (linear + cubic * x * x)).
inline constexpr double gelu_linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr double gelu_cubic = 0.044715 * gelu_linear;

/// Each of them keeps a NaN.
template <class Real>
Real activate(const Epilogue& epilogue, Real value) {
  switch (epilogue.activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return value < 0 ? 0 : value;
    case Activation::gelu:
      return value * (std::erfc(-value / std::numbers::sqrt2_v<Real>) / 2);
    case Activation::silu:
      return value / (1 + std::exp(-value));
    case Activation::leaky_relu:
      return value < 0 ? Real(epilogue.slope) * value : value;
    case Activation::relu6:
      return std::clamp<Real>(value, 0, 6);
    case Activation::hardswish:
      return value * (std::clamp<Real>(value + 3, 0, 6) / 6);
    case Activation::gelu_tanh:
      return value /
             (1 + std::exp(-value * (Real(gelu_linear) + Real(gelu_cubic) * value * value)));
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-value));
    case Activation::hardsigmoid:
      return std::clamp<Real>(value + 3, 0, 6) / 6;
  }
  return value;
}

/// The whole epilogue, on one sum.
template <class Real>
void finish(const Epilogue& epilogue, double sum, double bias, Real& out) {
  const double old = epilogue.beta == 0 ? 0 : epilogue.beta * out;
  out = static_cast<Real>(activate(epilogue, epilogue.alpha * sum + old + bias));
}

}  // namespace faltung::cpu
