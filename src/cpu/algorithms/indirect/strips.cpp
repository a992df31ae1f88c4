#include "cpu/algorithms/indirect/strips.hpp"

#include <numeric>

#include "cpu/algorithms/indirect/patches.hpp"
#include "cpu/tiling/costs.hpp"

namespace faltung::cpu {
namespace {

// A stage of this many pixels, and as many sums as that, each fill a third of a 512 KiB cache.
constexpr Index most_pixels = 168;
constexpr Index most_staged_channels = 256;
// Each task streams its part of the filter, which takes this many pixels to repay.
constexpr Index least_pixels = 48;
constexpr Index tasks_per_thread = 4;

}  // namespace

StripLayout::StripLayout(const Correlation& correlation, int threads, bool by_tap)
    : correlation(correlation),
      by_tap(by_tap),
      grids(list_phases(correlation)),
      team{threads},
      groups(correlation.shapes.result.size[group_axis]),
      inputs(correlation.shapes.image.size[channel_axis]),
      outputs(correlation.shapes.result.size[channel_axis]),
      vectors(ceil_div(outputs, kernels.lanes)),
      strips(ceil_div(vectors, kernels.strip_vectors)) {
  // One vector alone would wait on its own sums, so it joins a strip where that has room.
  if (vectors > 1 && vectors % 2 == 1 && kernels.strip_vectors == 2) --strips;
  for (const PhaseGrid& grid : grids) {
    most_taps = std::max(most_taps, grid.taps);
    first_taps.push_back(std::exchange(all_taps, all_taps + grid.taps));
  }
  cut_into_tasks();
}

void StripLayout::cut_into_tasks() {
  const Index pixels = grids[0].results[outer_axis] * grids[0].pixels();
  const Index others = groups * std::ssize(grids);
  const Index threads = team.threads;
  pixel_parts = ceil_div(pixels, most_pixels);
  if (others * pixel_parts < tasks_per_thread * threads && pixels >= least_pixels * threads)
    pixel_parts = round_up(pixel_parts, threads);
  const Index wanted =
      threads == 1 ? 1 : ceil_div(tasks_per_thread * threads, others * pixel_parts);
  const bool has_stages = by_tap || most_taps * inputs > most_chain;
  strip_parts = std::max(wanted, has_stages ? ceil_div(outputs, most_staged_channels) : 1);
  if (pixel_parts % threads != 0 && wanted > 1) strip_parts = round_up(strip_parts, threads);
  if (strip_parts > strips) {
    pixel_parts =
        std::min(ceil_div(pixels, Index{12}), pixel_parts * ceil_div(strip_parts, strips));
    strip_parts = strips;
    const Index round = threads / std::gcd(threads, others * strips);
    if (pixel_parts > round) pixel_parts -= pixel_parts % round;
  }
  // Parts that differ by a strip cost more than fewer parts do.
  while (strip_parts > 1 && strips < 4 * strip_parts && strips % strip_parts != 0) ++strip_parts;
  task_pixels = ceil_div(pixels, pixel_parts);
}

double StripLayout::cycles() const {
  const double taps = double(all_taps) / double(grids.size());
  const double depth = taps * double(inputs);
  const double columns = double(vectors) / double(strip_parts);
  const double filter_bytes = depth * columns * double(kernels.lanes * sizeof(float));
  const double share = grids[0].tiled_share(correlation);
  const double seeing = double(task_pixels) * share * grids[0].visible_share(correlation, x_axis);
  const double products =
      by_tap ? taps * cycles_to_multiply(std::max(seeing, 1.0), columns, double(inputs))
             : cycles_to_multiply(double(task_pixels), columns, depth * share);
  const double addresses =
      gathers_patches(correlation)
          ? 1 + depth / 12
          : taps / double(joins ? std::max<Index>(grids[0].phases[x_axis].taps, 1) : 1);
  const double task = 0.9 * products + cycles_to_stream(filter_bytes) +
                      double(task_pixels) * addresses * (2 + columns / 3) + 300;
  const Volume& filter = correlation.shapes.filter;
  return task * double(ceil_div<Index>(tasks(), team.threads)) +
         2 * cycles_to_move(filter, filter.size) / team.threads;
}

Window StripLayout::strip_window(Index group, Index phase, Index strip, Range channels) const {
  Window window = grids[phase].filter_window(correlation);
  window.first[outer_axis] = first_vector(strip) * kernels.lanes;
  window.count[outer_axis] = width_of(strip);
  window.first[group_axis] = group;
  window.first[channel_axis] = channels.first;
  window.count[channel_axis] = channels.count;
  return window;
}

}  // namespace faltung::cpu
