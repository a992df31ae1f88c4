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

Index count_products(const Problem& problem);

}  // namespace faltung::cpu
