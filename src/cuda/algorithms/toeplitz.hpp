// What the hosts of the two Toeplitz kernels share: their tiles and boxes.
#pragma once

#include <functional>

#include "cuda/algorithms/method.hpp"
#include "cuda/algorithms/plans.hpp"
#include "cuda/algorithms/staging.hpp"

namespace faltung::cuda {

using ToeplitzDraft = Draft<ToeplitzShape>;

/// Knobs start with the tile's extents, its channels and the strip.
class Toeplitz : public DraftingMethod<ToeplitzDraft> {
 public:
  Toeplitz(const Correlation& correlation, const GpuLimits& limits)
      : c_(correlation), limits_(limits) {}

 protected:
  using ChunkCount = std::function<int(const Window& width)>;

  /// Calls `add` with the first knobs of each tile worth a prediction.
  void for_each_tile(int strip_step, const std::function<void(Knobs)>& add) const;

  /// Also chooses the `run` of columns in which the inputs load. The band of a product starts up to
  /// a run early, so a shorter one may save it a chunk.
  std::optional<ToeplitzShape> begin_shape(const Knobs& knobs, int strip_step, int block,
                                           const ChunkCount& count_chunks, int& run) const;

  /// Gives the shape its boxes. `reach` is how many columns the last strip reads.
  std::optional<Tiling> lay_out(ToeplitzShape& shape, const Knobs& knobs, int run, int reach) const;

  /// Strips side by side share banks, unless they are an odd number of chunks apart.
  double conflicts_of(const ToeplitzShape& shape) const;

  const Correlation& correlation() const { return c_; }
  const GpuLimits& limits() const { return limits_; }

 private:
  Correlation c_;
  GpuLimits limits_;
};

MethodOffer toeplitz_sweep(const Correlation& correlation, const GpuLimits& limits);
MethodOffer toeplitz_gradient(const Problem& problem, const Correlation& correlation,
                              const GpuLimits& limits);

}  // namespace faltung::cuda
