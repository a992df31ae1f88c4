// The three passes as matrix products over views of their tensors.
#pragma once

#include <vector>

#include "cpu/kernels/gemm.hpp"
#include "faltung/problem.hpp"

namespace faltung::cpu {

/// The left factor is the patches of x (of dy, for backward-data), and the columns of the result
/// are channels. Backward-data gives one product for each phase of the stride, which spares it
/// from multiplying zeros.
std::vector<Product> lower_to_products(const Problem& problem);

/// Whether it is a backward-data pass in which each element of dx lies in exactly one patch. That
/// is a single product, whose result is the patches.
bool scatters_patches(const Problem& problem);

}  // namespace faltung::cpu
