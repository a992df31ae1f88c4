#pragma once

#include <cmath>
#include <numbers>

#include "problem/geometry.hpp"

namespace faltung::cpu {

/// Each of them keeps a NaN.
template <class Real>
Real activate(Epilogue::Function function, Real value) {
  if (function == Epilogue::relu) return value < 0 ? 0 : value;
  if (function == Epilogue::gelu)
    return value * std::erfc(-value / std::numbers::sqrt2_v<Real>) / 2;
  if (function == Epilogue::silu) return value / (1 + std::exp(-value));
  return value;
}

}  // namespace faltung::cpu
