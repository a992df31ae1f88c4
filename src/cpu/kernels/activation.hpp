// The operations of prologues and epilogues. Kernels call this, and name no activation.
#pragma once

#include <cmath>
#include <numbers>

#include "problem/geometry.hpp"

namespace faltung::cpu {

/// Each of them keeps a NaN.
template <class Real>
Real activate(Activation function, Real value) {
  if (function == Activation::relu) return value < 0 ? 0 : value;
  if (function == Activation::gelu)
    return value * std::erfc(-value / std::numbers::sqrt2_v<Real>) / 2;
  if (function == Activation::silu) return value / (1 + std::exp(-value));
  return value;
}

}  // namespace faltung::cpu
