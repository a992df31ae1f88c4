// A register-blocked matrix product whose rows, columns and steps are lists of offsets. With taps
// for steps it convolves a tile directly, and with pixels for steps it sums a filter's gradient.
#pragma once

#include <span>

#include "cpu/kernels/loops.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cpu {

/// sums[row.to + column.to] = the sum over steps of
///     left[row.from + step.from] * right[column.from + step.to],
/// where `sums` and `right` are whole vectors at each of those places.
struct Multiplication {
  Pointer left;
  Pointer right;
  Pointer sums;
  std::span<const Offsets> rows;
  std::span<const Offsets> columns;
  std::span<const Offsets> steps;
  /// Adds to the sums instead of replacing them.
  bool accumulates = false;
  /// The same again, with each of the three arrays moved on.
  struct {
    Index count = 1;
    Index left = 0;
    Index right = 0;
    Index sums = 0;
  } repeats = {};
  /// What it asks the cache for meanwhile.
  NextBytes next = {};
  /// A tile of rows meets all columns before the next one starts, which suits sums that lie row by
  /// row outside the cache.
  bool goes_by_rows = false;
};

struct MultiplyKernels {
  Index lanes;
  /// The columns of the register tile.
  Index tile_vectors;
  /// Each element of `left` meets all lanes.
  void (*broadcasting)(const Multiplication&);
  /// `left` is whole vectors too, so that each lane is a product of its own.
  void (*lanewise)(const Multiplication&);
};

MultiplyKernels multiply_kernels(DType dtype);

}  // namespace faltung::cpu
