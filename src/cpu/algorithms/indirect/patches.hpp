// For an image of a few channels, with those first or last. A task copies the rows under its
// results, with their padding. All terms of a result, its patch, then lie at fixed distances from
// its first, so that the pointwise kernel can take the layer.
#pragma once

#include "cpu/algorithms/indirect/indirect.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {

bool gathers_patches(const Correlation& correlation);

class Patches {
 public:
  Patches(const Correlation& correlation, Index most_pixels, Ledger& own);

  /// Of the terms, by tap and then by channel.
  std::span<const Index> offsets() const { return offsets_; }
  /// Lists the patches of the results from `place` on along x. `used` counts the floats that the
  /// task has copied into each row.
  void gather(const PixelLister& lister, const Coordinates& place, std::span<const float*> table,
              Index& used, void* scratch) const;

 private:
  // Of the image, and the floats of a pixel in each.
  Index planes_;
  Index pixel_floats_;
  // Along x, these floats lie under one result, and the next one's start a step later.
  Index span_;
  Index step_;
  Index pitch_;
  std::vector<Index> offsets_;
  Ledger::Entry rows_;
};

}  // namespace faltung::cpu
