// What a device supplies to the rewrites: strided copies with an epilogue or a prologue.
#pragma once

#include <functional>
#include <optional>

#include "faltung/device.hpp"
#include "faltung/options.hpp"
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
/// `to` is packed, and has the shape of `from`. The copy takes no bias.
using ProloguePlanner =
    std::function<Copy(const TensorDesc& from, const TensorDesc& to, const Prologue& prologue)>;

}  // namespace faltung
