// The epilogue, applied to a tile of sums while it is still in the cache.
#pragma once

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/loops.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cpu {

/// All in the compute type. `old` is laid out as `sums` is. It and `bias` may be null.
struct Finishing {
  Pointer sums;
  Pointer old;
  Pointer bias;
  Epilogue epilogue;
};

/// In the slab, `from` is the bias and `to` the sums. The innermost loop covers whole vectors of
/// sums, and its stride in the bias is 0 or 1.
using FinishKernel = void (*)(const Finishing& job, const Slab& slab);

FinishKernel finish_kernel(DType dtype);

}  // namespace faltung::cpu
