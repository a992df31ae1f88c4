// What a device supplies to the rewrites: strided copies with an epilogue.
#pragma once

#include <functional>
#include <optional>

#include "faltung/device.hpp"
#include "faltung/tensor.hpp"
#include "problem/geometry.hpp"

namespace faltung {

/// to[i] = activation(alpha * from[i - shift] + beta * to[i] + bias[i's channel]), where `from` is
/// zero outside its shape. With equal descriptions and no shift the two may be the same memory.
struct CopySpec {
  TensorDesc from;
  TensorDesc to;
  Dims shift;
  Epilogue epilogue = {};
  std::optional<Index> bias_stride = {};
};

using Copy = std::function<void(const void* from, void* to, const void* bias, Stream stream)>;
using CopyPlanner = std::function<Copy(const CopySpec& spec)>;

}  // namespace faltung
