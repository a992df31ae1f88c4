// What the hosts of the two grouped kernels share: their bundles, tiles and boxes.
#pragma once

#include <functional>

#include "cuda/algorithms/method.hpp"
#include "cuda/algorithms/plans.hpp"
#include "cuda/algorithms/staging.hpp"

namespace faltung::cuda {

using GroupedDraft = Draft<GroupedShape>;

/// Knobs start with the tile's extents, the groups of a bundle, the bundles of a block, and the row
/// and column tiles of a warp.
class Grouped : public DraftingMethod<GroupedDraft> {
 public:
  Grouped(const Correlation& correlation, const GpuLimits& limits)
      : c_(correlation), limits_(limits) {}

 protected:
  /// Calls `add` with the first knobs, all but the row tiles, of each tile worth a prediction.
  void for_each_tile(const std::function<void(Knobs)>& add) const;

  /// With its boxes, but without warps or effort.
  std::optional<GroupedDraft> begin_draft(const Knobs& knobs) const;

  /// Eight pixels lie in different banks if they are neighbours in a row.
  static double conflicts_of(const GroupedShape& shape);

  const Correlation& correlation() const { return c_; }
  const GpuLimits& limits() const { return limits_; }

 private:
  bool can_merge() const { return c_.math.allow_transforms && c_.groups > 1; }

  Correlation c_;
  GpuLimits limits_;
};

MethodOffer grouped_sweep(const Correlation& correlation, const GpuLimits& limits);
MethodOffer grouped_gradient(const Problem& problem, const Correlation& correlation,
                             const GpuLimits& limits);

}  // namespace faltung::cuda
