// A layer whose taps never overlap, as the matrices of one product d = a b'. A patch embedding is
// then a pointwise layer whose channels are the elements of a patch, and no copy gathers those.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cuda/kernels/pointwise.hpp"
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

}  // namespace faltung::cuda
