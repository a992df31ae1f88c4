// What the hosts of the two Toeplitz kernels share: the choice and layout of their tiles.
#pragma once

#include <functional>

#include "cuda/algorithms/toeplitz/shape.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/tiling/staging.hpp"

namespace faltung::cuda {

using ToeplitzLayout = KernelLayout<ToeplitzShape>;

/// How the parameters of both kernels start.
struct ToeplitzTile {
  Extents extents;
  int channels;
  int strip;
};

class Toeplitz {
 public:
  Toeplitz(Correlation correlation, const GpuLimits& limits)
      : c_(std::move(correlation)), limits_(limits) {}

 protected:
  using ChunkCount = std::function<int(const Window& width)>;

  /// Calls `add` with each tile worth a prediction.
  void for_each_tile(int strip_step, const std::function<void(const ToeplitzTile&)>& add) const;

  /// Also chooses the `run` of columns in which the inputs load. The band of a product starts up to
  /// a run early, so a shorter one may save it a chunk.
  std::optional<ToeplitzShape> begin_shape(const ToeplitzTile& tile, int strip_step, int block,
                                           const ChunkCount& count_chunks, int& run) const;

  /// Gives the shape its shared tiles. `reach` is how many columns the last strip reads.
  std::optional<Tiling> lay_out(ToeplitzShape& shape, const ToeplitzTile& tile, int run,
                                int reach) const;

  /// Strips side by side share banks, unless they are an odd number of chunks apart.
  double conflicts_of(const ToeplitzShape& shape) const;

  const Correlation& correlation() const { return c_; }
  const GpuLimits& limits() const { return limits_; }

 private:
  Correlation c_;
  GpuLimits limits_;
};

FamilyOffer toeplitz_sweep(const Correlation& correlation, const GpuLimits& limits);
FamilyOffer toeplitz_gradient(const Problem& problem, const Correlation& correlation,
                              const GpuLimits& limits);

}  // namespace faltung::cuda
