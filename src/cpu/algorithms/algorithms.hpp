// One factory for each CPU algorithm.
#pragma once

#include <memory>

#include "algorithm/algorithm.hpp"
#include "problem/geometry.hpp"
#include "runtime/source_version.hpp"

namespace faltung::cpu {

std::unique_ptr<const Algorithm> make_simple();
std::unique_ptr<const Algorithm> make_channel_sums();
std::unique_ptr<const Algorithm> make_implicit_gemm();
std::unique_ptr<const Algorithm> make_direct(double cache_bytes);
std::unique_ptr<const Algorithm> make_indirect();
std::unique_ptr<const Algorithm> make_depthwise(double cache_bytes);
std::unique_ptr<const Algorithm> make_winograd(double cache_bytes);
std::unique_ptr<const Algorithm> make_fft(double cache_bytes);
/// On smaller problems these three would only lengthen the race. A round of `most_terms` is what
/// `direct` takes, which is the quickest plain sum for the FFT's guard to fall back on.
std::unique_ptr<const Algorithm> make_partition(Index least_terms = 256, Index most_terms = 65536);
std::unique_ptr<const Algorithm> make_overlap_add(Index least_stride = 8);
std::unique_ptr<const Algorithm> make_whole_fft(double cache_bytes, Index least_terms = 256);

/// Of an algorithm with these sources besides those that all share.
inline std::string version_with(std::initializer_list<std::string_view> sources) {
  return source_version(
      sources, source_version({"algorithm/", "problem/geometry", "cpu/kernels/", "cpu/tiling/"}));
}

}  // namespace faltung::cpu
