// Strided copies between tensors and scratch memory, which convert and transpose on the way.
#pragma once

#include "cpu/kernels/loops.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cpu {

/// Vectorised when the innermost loop has unit stride in `to`, and it or the next has in `from`.
using MoveKernel = void (*)(Pointer from, Pointer to, const Slab& slab);

struct MoveKernels {
  /// From the element type to the compute type, and back.
  MoveKernel load;
  MoveKernel store;
  /// These two work on the compute type. `clear` reads nothing.
  MoveKernel clear;
  MoveKernel add;
};

/// The compute type is `arithmetic` if that is f64, and otherwise f32.
MoveKernels move_kernels(DType dtype, DType arithmetic);

}  // namespace faltung::cpu
