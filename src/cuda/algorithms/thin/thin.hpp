// What the hosts of the three thin kernels share: folding, and the layout of their shared tiles.
#pragma once

#include "cuda/algorithms/thin/shape.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/tiling/staging.hpp"

namespace faltung::cuda {

using ThinLayout = KernelLayout<ThinShape>;

/// How the parameters of a kernel with thin inputs start.
struct ThinInputTile {
  Extents extents;
  /// Of a warp's sums.
  int row_tiles;
  int column_tiles;
};

class Thin {
 public:
  /// Unless a block `needs_channels` of the thin image, those are folded into its rows.
  Thin(Correlation correlation, const GpuLimits& limits, bool has_thin_inputs, bool needs_channels);

 protected:
  /// It lacks its warps.
  std::optional<ThinShape> shape_for_thin_inputs(const ThinInputTile& params, int most_run) const;

  /// The column tiles that cut the wide channels into even slices.
  std::vector<int> column_tile_choices() const;

  int slices(const ThinShape& shape) const;
  int chunk() const { return 16 / c_.element_bytes(); }
  /// A thin image with its channels last has one channel here, and rows that many times as long.
  /// They then move in whole vectors.
  const Correlation& correlation() const { return c_; }
  int folded() const { return folded_; }
  const GpuLimits& limits() const { return limits_; }

 private:
  void choose_run(ThinShape& shape, int most_run) const;

  Correlation c_;
  GpuLimits limits_;
  int folded_ = 1;
};

/// Without what packing ignores, so that configs share one kernel for it.
ThinShape packing_shape(const ThinShape& shape);

FamilyOffer thin_inputs(const Correlation& correlation, const GpuLimits& limits);
FamilyOffer thin_outputs(const Correlation& correlation, const GpuLimits& limits);
FamilyOffer thin_gradient(const Problem& problem, const Correlation& correlation,
                          const GpuLimits& limits);

}  // namespace faltung::cuda
