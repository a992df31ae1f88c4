// The names that a pin may use. A name of another device or build is no mistake, so the registries
// at hand cannot tell.
#pragma once

#include <array>
#include <string_view>

#include "faltung/settings.hpp"

namespace faltung {

inline constexpr auto algorithm_names = std::to_array<std::string_view>(
    {"banded",         "channel_sums", "cublaslt",       "cudnn",        "dense",
     "depthwise",      "direct",       "dots",           "fft",          "fold",
     "gemv",           "grouped",      "implicit_gemm",  "implicit_mma", "indirect",
     "overlap_add",    "pad",          "partition",      "pointwise",    "regions",
     "relayout",       "repack",       "simple",         "split_bias",   "split_epilogue",
     "split_gradient", "split_norm",   "split_prologue", "split_scale",  "split_statistics",
     "stacked",        "thin",         "toeplitz",       "whole_fft",    "winograd"});

/// Throws InvalidArgument.
void check_algorithm_names(const Pins& pins);

}  // namespace faltung
