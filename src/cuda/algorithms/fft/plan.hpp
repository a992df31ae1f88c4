// Runs a pass through Fourier transforms of overlapping tiles: two tensors go in, their spectra are
// multiplied and summed, and the third comes out. It computes in f64, for the sake of its guard in
// guard.cuh.
#pragma once

#include <array>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/tiling/correlation.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/vendor/cufft.hpp"

namespace faltung::cuda {

struct FftLayout {
  /// Of the transform, and the outputs that one tile gives.
  std::array<int, 3> lengths;
  std::array<int, 3> outputs;
  /// In the whole batch.
  Index tiles;
  CostEstimate estimate;
};

/// `plain` takes the calls with many weak results. For a sweep, it must prepare its filter.
ExecutablePtr plan_fft(Gpu& gpu, const FftLibrary& library, const Problem& problem,
                       const Correlation& correlation, const FftLayout& layout,
                       std::shared_ptr<const GatedPlan> plain);

}  // namespace faltung::cuda
