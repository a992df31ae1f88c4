// How a product of groups with several channels is cut into tasks, and how its filter is packed.
// A task takes a range of one phase's pixels and some strips of result channels.
#pragma once

#include "cpu/algorithms/indirect/indirect.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {

inline constexpr Arrangement strip_arrangement{
    {group_axis, z_axis, y_axis, x_axis, channel_axis, outer_axis}};

struct StripLayout {
  StripLayout(const Correlation& correlation, int threads, bool by_tap);

  struct Share {
    Index group;
    Index phase;
    Range pixels;
    Range strips;
  };

  Index tasks() const { return groups * pixel_parts * std::ssize(grids) * strip_parts; }
  Share share_of(Index task) const {
    const Index rest = task / strip_parts / std::ssize(grids);
    const Index phase = task / strip_parts % std::ssize(grids);
    const Index pixels = grids[phase].results[outer_axis] * grids[phase].pixels();
    return {rest / pixel_parts, phase, part_of(pixels, pixel_parts, rest % pixel_parts),
            part_of(strips, strip_parts, task % strip_parts)};
  }
  double cycles() const;
  double table_bytes() const { return double(most_taps * task_pixels) * sizeof(float*); }

  Index first_vector(Index strip) const {
    return strip == strips ? vectors : strip * kernels.strip_vectors;
  }
  Index width_of(Index strip) const {
    return (first_vector(strip + 1) - first_vector(strip)) * kernels.lanes;
  }
  Range channels_of(Range some_strips) const {
    const Index first = first_vector(some_strips.first) * kernels.lanes;
    const Index end = first_vector(some_strips.first + some_strips.count) * kernels.lanes;
    return {first, std::min(end, outputs) - first};
  }

  /// Of the packed filter.
  double filter_floats() const {
    return double(groups) * double(all_taps) * double(inputs) * double(vectors * kernels.lanes);
  }
  Index strip_offset(Index group, Index phase, Index strip) const {
    return inputs * kernels.lanes *
           ((group * all_taps + first_taps[phase]) * vectors +
            grids[phase].taps * first_vector(strip));
  }
  /// Some input channels of a strip, in the filter as it is given.
  Window strip_window(Index group, Index phase, Index strip, Range channels) const;
  /// Whether it stays in the cache from one task to the next.
  bool has_small_filter() const { return all_taps * inputs * vectors * kernels.lanes <= 32768; }
  bool keeps_filter() const { return has_small_filter() && strip_parts == 1; }

  Correlation correlation;
  bool by_tap;
  std::vector<PhaseGrid> grids;
  IndirectKernels kernels = indirect_kernels(correlation.dtype);
  bool joins = !by_tap && joins_taps(correlation);
  Team team;
  Index groups;
  /// In a group.
  Index inputs;
  Index outputs;
  Index vectors;
  Index strips;
  Index most_taps = 0;
  Index all_taps = 0;
  /// Of each phase, among the taps of all.
  std::vector<Index> first_taps;
  Index pixel_parts = 0;
  Index strip_parts = 0;
  Index task_pixels = 0;

 private:
  void cut_into_tasks();
};

}  // namespace faltung::cpu
