// Shares an image out among the blocks of a streaming kernel.
#pragma once

#include "cuda/runtime/gpu.hpp"
#include "cuda/streaming/arguments.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cuda {

struct StripSizes {
  int blocks_per_multiprocessor;
  /// The pixels of a thread.
  Index least;
  Index most;
};

/// Short strips balance the load, and each has to repay reading its coefficients.
inline constexpr StripSizes applying_strips{8, 4, 16};

struct WalkLaunch {
  PixelWalk walk;
  Index blocks;
};

/// Only the shape of x counts.
WalkLaunch walk_over(const Gpu& gpu, const TensorDesc& x, int run, const StripSizes& sizes);

}  // namespace faltung::cuda
