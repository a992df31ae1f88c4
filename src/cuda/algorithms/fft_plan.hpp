// Runs a pass through Fourier transforms of overlapping tiles: two tensors go in, their spectra are
// multiplied and summed, and the third comes out.
#pragma once

#include <array>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/algorithms/correlation.hpp"
#include "cuda/algorithms/effort.hpp"
#include "cuda/cufft.hpp"

namespace faltung::cuda {

struct FftDraft {
  /// Of the transform, and the outputs that one tile gives.
  std::array<int, 3> lengths;
  std::array<int, 3> outputs;
  /// In the whole batch.
  Index tiles;
  Effort effort;
};

ExecutablePtr plan_fft(Gpu& gpu, const FftLibrary& library, const Correlation& correlation,
                       const FftDraft& draft);

}  // namespace faltung::cuda
