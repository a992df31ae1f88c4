// One factory for each CPU algorithm.
#pragma once

#include <memory>

#include "algorithm/algorithm.hpp"

namespace faltung::cpu {

std::unique_ptr<const Algorithm> make_simple();
std::unique_ptr<const Algorithm> make_implicit_gemm();

}  // namespace faltung::cpu
