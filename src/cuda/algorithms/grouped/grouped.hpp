// What the hosts of the two grouped kernels share: their bundles and tiles.
#pragma once

#include <functional>

#include "cuda/algorithms/grouped/shape.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/tiling/staging.hpp"

namespace faltung::cuda {

using GroupedLayout = KernelLayout<GroupedShape>;

struct GroupedParams {
  Extents tile;
  /// The groups of a bundle, and the bundles of a block.
  int merged;
  int bundles;
  /// Of a warp's sums.
  int row_tiles;
  int column_tiles;
  /// A gradient's block has `k_slices` sets of this many, which take different pixels.
  int warps = 0;
  int k_slices = 0;
  int is_overlapped = 0;
};

class Grouped : public KernelFamilyOf<GroupedParams, GroupedLayout> {
 public:
  Grouped(Correlation correlation, const GpuLimits& limits)
      : c_(std::move(correlation)), limits_(limits) {}

 protected:
  /// Calls `add` for each tile worth a prediction, with no row tiles or warps yet.
  void for_each_tile(const std::function<void(GroupedParams)>& add) const;

  /// With its shared tiles, but without warps or estimate.
  std::optional<GroupedLayout> begin_layout(const GroupedParams& params) const;

  /// Eight pixels lie in different banks if they are neighbours in a row.
  static double conflicts_of(const GroupedShape& shape);

  const Correlation& correlation() const { return c_; }
  const GpuLimits& limits() const { return limits_; }

 private:
  bool can_merge() const { return c_.math.allow_transforms && c_.groups > 1; }

  Correlation c_;
  GpuLimits limits_;
};

FamilyOffer grouped_sweep(const Correlation& correlation, const GpuLimits& limits);
FamilyOffer grouped_gradient(const Problem& problem, const Correlation& correlation,
                             const GpuLimits& limits);

}  // namespace faltung::cuda
