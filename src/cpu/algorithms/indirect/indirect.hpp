// Forward and backward-data on f32 images with channels last, read and written where they lie.
#pragma once

#include <vector>

#include "cpu/kernels/indirect.hpp"
#include "cpu/tiling/correlation.hpp"
#include "cpu/tiling/plan_estimate.hpp"

namespace faltung::cpu {

/// One phase of the stride, on all axes. A forward pass has just one.
struct PhaseGrid {
  PhaseGrid(const Correlation& correlation, Index number);

  /// Of one sample.
  Index pixels() const { return results[z_axis] * results[y_axis] * results[x_axis]; }
  /// The pixel of a number in the order of memory.
  Coordinates place_of(Index pixel) const;
  /// Its taps in the filter, with one group and one channel on each side.
  Window filter_window(const Correlation& correlation) const;

  Coordinates numbers;
  std::array<Phase, pixel_axes.size()> phases{};
  Coordinates results = all_ones;
  Index taps = 1;
};

std::vector<PhaseGrid> list_phases(const Correlation& correlation);

/// A task's means to list the addresses of pixels.
struct PixelLister {
  /// The image's row under a result, for a tap in depth and height. Null in the padding.
  const float* image_row(const Coordinates& place, Index tap_z, Index tap_y) const;
  /// The pixels first + i * step of such a row.
  void list_inputs(const float* row, Index first, Index step, std::span<const float*> table) const;
  /// The results from `place` on along x.
  void list_outputs(const Coordinates& place, std::span<float*> table) const;

  const Correlation& correlation;
  const PhaseGrid& grid;
  const Parties& parties;
  Index group;
  /// As many as a pixel has channels.
  const float* zeros;
};

PlanEstimate estimate_indirect_product(const Correlation& correlation, int threads);
PlanEstimate estimate_indirect_slide(const Correlation& correlation, int threads);

}  // namespace faltung::cpu
