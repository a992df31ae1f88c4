// The window of the image that a block of results needs, and where its taps lie in a tile of it.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "cpu/tiling/toolkit.hpp"

namespace faltung::cpu {

class Halo {
 public:
  Halo(const Correlation& correlation, Lanes lanes) : lanes_(lanes) {
    for (const Axis axis : spatial_axes) {
      const CorrelationAxis& along = correlation.along(axis);
      std::optional<std::pair<Index, Index>> reach;
      for (const Phase& phase : along.phases) {
        if (phase.taps == 0) continue;
        const Index last = phase.start + (phase.taps - 1) * along.tap_step;
        const auto [lowest, highest] = reach.value_or(std::pair(phase.start, last));
        reach = {std::min(lowest, phase.start), std::max(highest, last)};
      }
      const auto [lowest, highest] = reach.value_or(std::pair(0, 0));
      // Positions that no tap meets stay out of the tile.
      const Index step = std::gcd(along.image_step, lowest == highest ? 0 : along.tap_step);
      axes_[axis] = {lowest, step, along.image_step / step, along.tap_step / step,
                     (highest - lowest) / step};
    }
    // Lanes along the channels read the image one element at a time, so it needs no transposing.
    const Volume& image = correlation.shapes.image;
    const bool is_planar = image.stride[channel_axis] != 1 && image.stride[group_axis] != 1;
    if (lanes == Lanes::channels && is_planar) lanes_ = Lanes::pixels;
  }

  Arrangement arrangement() const { return image_arrangement(lanes_); }
  bool is_planar() const { return lanes_ == Lanes::pixels; }

  /// `block` counts results of one phase, and has the image's channels.
  Window window(Window block) const {
    for (const Axis axis : spatial_axes) {
      const Reach& reach = axes_[axis];
      block.first[axis] = block.first[axis] * reach.per_result * reach.step + reach.lowest;
      block.count[axis] = (block.count[axis] - 1) * reach.per_result + reach.span + 1;
      block.step[axis] = reach.step;
    }
    return block;
  }

  /// The taps of an axis with one phase that meet the image anywhere in a block. It is never empty.
  static Range visible_taps(const Correlation& correlation, Axis axis, Index first, Index count) {
    const CorrelationAxis& along = correlation.along(axis);
    const Phase& phase = along.phases[0];
    const Index start = phase.start + first * along.image_step;
    const Index size = correlation.shapes.image.size[axis];
    const Index begin =
        std::max<Index>(0, ceil_div(-start - (count - 1) * along.image_step, along.tap_step));
    const Index end = std::min(phase.taps, ceil_div(size - start, along.tap_step));
    return begin < end ? Range{begin, end - begin} : Range{0, 1};
  }

  // These three count positions of the tile.
  Index per_result(Axis axis) const { return axes_[axis].per_result; }
  Index per_tap(Axis axis) const { return axes_[axis].per_tap; }
  Index start_of(Axis axis, const Phase& phase) const {
    return phase.taps == 0 ? 0 : (phase.start - axes_[axis].lowest) / axes_[axis].step;
  }

 private:
  struct Reach {
    Index lowest = 0;
    Index step = 1;
    Index per_result = 1;
    Index per_tap = 0;
    Index span = 0;
  };

  Lanes lanes_;
  std::array<Reach, pixel_axes.size()> axes_;
};

}  // namespace faltung::cpu
