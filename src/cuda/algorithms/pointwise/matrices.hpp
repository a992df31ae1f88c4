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

struct Digit {
  Index extent;
  Index stride;
};

/// The fastest first.
using Digits = std::vector<Digit>;

/// A tensor by two indices.
struct Flattened {
  const TensorDesc& desc;
  std::array<Digits, 2> indices;
  Index origin = 0;

  Flattened swapped() const { return {desc, {indices[1], indices[0]}, origin}; }
};

/// Its runs stay aligned when they move by any of the `gaps`. With a spread of 2, its run is 0
/// unless it can move in pairs.
MatrixView view_of(const Flattened& tensor, int spread = 1, const std::vector<int>& gaps = {});

bool fits_int_offsets(const TensorDesc& desc);

Problem with_filter(const Problem& problem, const TensorDesc& w);

/// The tensor cores read floats only along the sum. Output channels come first then.
Problem with_turned_filter(const Problem& problem);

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
