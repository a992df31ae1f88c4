// A blocked matrix product over views. Each task gathers cache-sized pieces of its two factors,
// converting and zero-padding on the way, so no operand is ever copied whole.
#pragma once

#include <array>
#include <cstddef>

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/matrix_view.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cpu {

/// out = left * right, for each group.
struct Product {
  MatrixView left;
  MatrixView right;
  MatrixView out;
  Index groups = 1;
  /// Whether the rows of `out` are the channels that the bias goes with, or else its columns.
  bool bias_by_row = false;
  Index bias_stride = 0;
  Epilogue epilogue;

  /// The same result with the factors swapped, which turns the vector lanes along the other side.
  Product transposed() const {
    return {right.transposed(), left.transposed(), out.transposed(), groups,
            !bias_by_row,       bias_stride,       epilogue};
  }
};

struct ProductData {
  const void* left;
  const void* right;
  const void* bias;
  void* out;
};

/// One block of one group's output, with the whole of its reduction. No two tasks share an output,
/// so results do not depend on the threads' timing.
struct GemmTask {
  Index group;
  Range rows;
  Range columns;
};

inline constexpr Index tile_rows = 6;
inline constexpr Index most_task_rows = 128 * tile_rows;
/// In bytes of the compute type, so that a piece of the right factor fits half of a 512 KiB L2.
inline constexpr Index most_task_row_bytes = 1024;

struct GemmKernel {
  const char* target;
  /// The width of the register tile. Tasks whose width is a multiple of it waste nothing.
  Index tile_row_bytes;
  /// For a task of at most these rows, bytes per row and terms in each sum.
  std::size_t (*scratch_bytes)(Index rows, Index row_bytes, Index depth);
  /// By DType.
  std::array<void (*)(const Product&, const ProductData&, const GemmTask&, void* scratch), 4> run;
};

/// For the best SIMD target of this CPU.
GemmKernel gemm_kernel();

}  // namespace faltung::cpu
