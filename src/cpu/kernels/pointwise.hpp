// The product of indirect.hpp under a single tap. With few channels, a tile of sums takes about as
// long to begin and to store as to multiply, so this kernel leaves out all that is rare.
#pragma once

#include "cpu/kernels/indirect.hpp"

namespace faltung::cpu {

/// They have one width, and the output's channels fill them all.
struct Strips {
  Index count;
  /// From one's filter to the next.
  Index stride;
  /// Of each channel from a pixel's address, or null if they follow each other.
  const Index* offsets = nullptr;
};

/// The output's alpha is 1, and its beta 0 or 1.
using PointwiseKernel = void (*)(const IndirectProduct&, const Strips&);

PointwiseKernel pointwise_kernel();

}  // namespace faltung::cpu
