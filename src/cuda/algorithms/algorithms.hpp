// One factory for each of our own GPU algorithms.
#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "algorithm/algorithm.hpp"
#include "algorithm/copy.hpp"
#include "cuda/runtime/cost_model.hpp"
#include "cuda/runtime/gpu.hpp"
#include "cuda/vendor/cublaslt.hpp"
#include "cuda/vendor/cufft.hpp"
#include "runtime/source_version.hpp"

namespace faltung::cuda {

std::unique_ptr<const Algorithm> make_simple(Gpu& gpu);
std::unique_ptr<const Algorithm> make_depthwise(Gpu& gpu);
std::unique_ptr<const Algorithm> make_toeplitz(Gpu& gpu);
std::unique_ptr<const Algorithm> make_banded(Gpu& gpu);
std::unique_ptr<const Algorithm> make_grouped(Gpu& gpu);
std::unique_ptr<const Algorithm> make_thin(Gpu& gpu);
std::unique_ptr<const Algorithm> make_dense(Gpu& gpu);
std::unique_ptr<const Algorithm> make_stacked(Gpu& gpu);
std::unique_ptr<const Algorithm> make_pointwise(Gpu& gpu);
std::unique_ptr<const Algorithm> make_regions(Gpu& gpu);
std::unique_ptr<const Algorithm> make_dots(Gpu& gpu);
std::unique_ptr<const Algorithm> make_gemv(Gpu& gpu);
std::unique_ptr<const Algorithm> make_implicit_gemm(Gpu& gpu);
std::unique_ptr<const Algorithm> make_implicit_mma(Gpu& gpu);
std::unique_ptr<const Algorithm> make_overlap_add(Gpu& gpu);
std::unique_ptr<const Algorithm> make_channel_sums(Gpu& gpu);
std::unique_ptr<const Algorithm> make_fft(Gpu& gpu, const FftLibrary& library);
std::unique_ptr<const Algorithm> make_cublaslt(Gpu& gpu, const MatmulLibrary& library);
Copy plan_copy(Gpu& gpu, const CopySpec& spec);

/// All of them, with the rewrites.
Registry make_own_algorithms(Gpu& gpu, const FftLibrary& library);

/// Of an algorithm with these sources besides those that all share.
inline std::string version_with(std::initializer_list<std::string_view> sources) {
  return source_version(
      sources,
      source_version({"algorithm/", "problem/geometry", "cuda/algorithms/copy/", "cuda/device/",
                      "cuda/streaming/", "cuda/tiling/", "cuda/runtime/jit"}));
}

/// The name of an element type in device code.
inline std::string_view device_type(DType dtype) {
  constexpr std::array<std::string_view, 4> names{"double", "float", "Float16", "BFloat16"};
  return names[static_cast<std::size_t>(dtype)];
}

}  // namespace faltung::cuda
