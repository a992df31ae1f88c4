// One factory for each CPU algorithm.
#pragma once

#include <memory>

#include "algorithm/algorithm.hpp"

namespace faltung::cpu {

std::unique_ptr<const Algorithm> make_simple();
std::unique_ptr<const Algorithm> make_channel_sums();
std::unique_ptr<const Algorithm> make_implicit_gemm();
std::unique_ptr<const Algorithm> make_direct(double cache_bytes);
std::unique_ptr<const Algorithm> make_depthwise(double cache_bytes);
std::unique_ptr<const Algorithm> make_winograd(double cache_bytes);
std::unique_ptr<const Algorithm> make_fft(double cache_bytes);

}  // namespace faltung::cpu
