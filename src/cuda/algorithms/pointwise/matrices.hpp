// A layer whose taps never overlap, as the matrices of one product d = a b'. A patch embedding is
// then a pointwise layer whose channels are the elements of a patch, and no copy gathers those.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cuda/algorithms/pointwise/shape.hpp"
#include "cuda/runtime/gpu.hpp"
#include "faltung/problem.hpp"

namespace faltung::cuda {

struct MatrixView {
  Sheet sheet;
  /// Without its address.
  MatrixArgument argument;
};

/// The rows of d are pixels, or for the filter gradient the elements of a patch.
struct Matrices {
  MatrixView a;
  MatrixView b;
  MatrixView d;
  /// As in PointwiseArguments.
  std::vector<int> gaps;
};

/// Matrices, or the reason that the problem has none. It reads shapes and strides, and no options
/// but those of the geometry.
std::variant<Matrices, std::string> offer_matrices(const Problem& problem);

/// Nothing unless TMA can bring tiles of these extents, and gains by it. It is slow on
/// short rows, and on tiles that lie mostly outside the matrix.
std::optional<TileSpec> tiles_of(const MatrixView& view, std::array<int, 2> tile,
                                 int element_bytes);

}  // namespace faltung::cuda
