// Passes on f32 and bf16 images with channels last, which are read and written where they lie.
#pragma once

#include <vector>

#include "algorithm/preparing_plan.hpp"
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
  /// Of one of its taps, which count along x first.
  Index offset_in_filter(const Correlation& correlation, Index tap) const;
  double visible_share(const Correlation& correlation, Axis axis) const {
    return correlation.visible_share(axis, numbers[axis]);
  }
  /// About the share that whole register tiles, which lie along x, do not skip.
  double tiled_share(const Correlation& correlation) const {
    return visible_share(correlation, z_axis) * visible_share(correlation, y_axis);
  }

  Coordinates numbers;
  std::array<Phase, pixel_axes.size()> phases{};
  Coordinates results = all_ones;
  Index taps = 1;
};

std::vector<PhaseGrid> list_phases(const Correlation& correlation);

/// Where a tensor holds only its latest rows, how many: row y lies at y % ring. Otherwise 0.
struct Rings {
  Index image = 0;
  Index result = 0;
};

/// A task's means to list the addresses of pixels.
struct PixelLister {
  /// The image's row under a result, for a tap in depth and height. Null in a padding of zeros.
  const float* image_row(const Coordinates& place, Index tap_z, Index tap_y) const;
  /// The pixels first + i * step of such a row.
  void list_inputs(const float* row, Index first, Index step, std::span<const float*> table) const;
  /// The results from `place` on along x.
  void list_outputs(const Coordinates& place, std::span<float*> table) const;

  const Correlation& correlation;
  const PhaseGrid& grid;
  const Parties& parties;
  Index group;
  /// As many as a tap reads.
  const float* zeros;
  Rings rings = {};
};

/// Rows of one sample's result, in a forward pass on two axes.
struct RowJob {
  Parties parties;
  Rings rings;
  /// As in IndirectOutput. It must be 0 for a depthwise layer.
  std::uintptr_t to_old = 0;
  const float* filter = nullptr;
  Index sample = 0;
  Range rows = {};
};

/// A plan that can also run in parts on the calling thread, if it was made with all its axes.
class RowPlan : public PreparingPlan {
 public:
  /// `scratch` is what the workspace has after the prepared filter.
  virtual void run_rows(const RowJob& job, void* scratch) const = 0;
};

/// The `number`th of that many parts, which differ by one at most.
inline Range part_of(Index count, Index parts, Index number) {
  const Index first = count / parts * number + std::min(number, count % parts);
  return {first, count / parts + (number < count % parts ? 1 : 0)};
}

bool is_depthwise(const Correlation& correlation);
/// Whether a row's taps can be read as one, since their pixels are narrow and adjoin.
bool joins_taps(const Correlation& correlation);
/// Whether the pointwise kernel can store them.
bool has_plain_results(const Correlation& correlation);
bool dots_read_filter_in_place(const Correlation& correlation);
/// For bf16: with the image's channels and the strides of image and result counted in pairs.
Correlation in_pairs(Correlation correlation);
/// Why the default config does not take the problem, or nothing.
std::string refusal_of_indirect(const Problem& problem);

/// Of a config.
enum class Form : std::uint8_t {
  usual,
  /// The lanes run along the image's channels.
  dots,
  /// Each tap is added to just the results for which it is no padding.
  by_tap,
  /// A depthwise layer goes pixel by pixel.
  streaming,
};

/// These two make a RowPlan.
PlanEstimate estimate_indirect_product(const Correlation& correlation, int threads, Form form);
PlanEstimate estimate_indirect_slide(const Correlation& correlation, int threads, Form form);

PlanEstimate estimate_indirect_pairs(const Correlation& correlation, int threads);
PlanEstimate estimate_indirect_dots(const Correlation& correlation, int threads);
PlanEstimate estimate_indirect_gradient(const Correlation& correlation, int threads);

}  // namespace faltung::cpu
