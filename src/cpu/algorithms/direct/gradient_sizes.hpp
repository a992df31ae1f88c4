// The blocks of the filter and the tiles of pixels in a direct backward-filter plan.
#pragma once

#include "cpu/algorithms/direct/direct.hpp"
#include "cpu/algorithms/direct/row_phases.hpp"
#include "cpu/tiling/blocking.hpp"
#include "cpu/tiling/costs.hpp"

namespace faltung::cpu {

struct GradientSizes : DirectRecipe {
  // Rounding errors grow with the length of a sum.
  static constexpr Index most_slice_pixels = 1 << 15;
  // What the blocks of the filter leave room for in the cache.
  static constexpr Index usual_tile_pixels = 128;

  // A product for each tap has a row for each channel alone, and has to repay that.
  static constexpr double most_skipping_share = 0.85;
  static constexpr Index least_skipping_channels = 16;

  explicit GradientSizes(const DirectRecipe& recipe)
      : DirectRecipe(recipe), halo(correlation, tools.lanes), row_phases(halo, tools.lanes) {
    const Parties& shapes = correlation.shapes;
    for (const Axis axis : spatial_axes) taps *= shapes.filter.size[axis];
    Coordinates size = tools.in_vectors(shapes.filter.size, outer_axis);
    Coordinates all_pixels = all_ones;
    size[z_axis] = size[y_axis] = size[x_axis] = 1;
    for (const Axis axis : pixel_axes) {
      all_pixels[axis] =
          round_up(shapes.result.size[axis], axis == x_axis ? tools.pixels_per_vector() : 1);
      size[x_axis] *= all_pixels[axis];
    }

    BlockingLimits limits{.bytes = 2 * tools.tile_bytes(), .threads = threads};
    limits.grain = {tools.strip_for(size[outer_axis]), 1, 1, usual_tile_pixels, tools.bundle(),
                    halo.is_planar() ? 2 : 16};
    limits.most = {0, 0, 0, most_slice_pixels, most_groups, 0};
    const Coordinates usual = usual_tile(all_pixels, usual_tile_pixels * tools.pixels_per_vector());
    blocks = choose_blocking(size, limits, [&](const Coordinates& block) {
      const Appraisal tile = appraise_tile(block, usual);
      Coordinates filter = shapes.filter.size;
      for (const Axis axis : {outer_axis, group_axis, channel_axis}) filter[axis] = block[axis];
      return Appraisal{double(block[x_axis]) / pixels_in(usual) * tile.cycles +
                           3 * cycles_to_move(shapes.filter, filter) +
                           (tools.lanes == Lanes::pixels ? sum_bytes(block) / 4 : 0),
                       tile.bytes + sum_bytes(block)};
    });
    const auto slices =
        static_cast<int>(std::min<Index>(threads, ceil_div(size[x_axis], blocks.block[x_axis])));
    BlockingLimits of_tiles{.bytes = tools.tile_bytes(), .threads = slices == 1 ? 1 : 2 * slices};
    of_tiles.grain[x_axis] = tools.pixels_per_vector();
    // A tile in one piece can be asked for ahead.
    if (size[x_axis] / all_pixels[outer_axis] >= 4 * usual_tile_pixels)
      of_tiles.most[outer_axis] = 1;
    tiles = choose_blocking(all_pixels, of_tiles, [&](const Coordinates& tile) {
      return appraise_tile(blocks.block, tile);
    });
    for (const Axis axis : spatial_axes) visible_share *= correlation.visible_share(axis, 0);
    skips_padding = visible_share <= most_skipping_share && tools.lanes == Lanes::channels &&
                    blocks.block[channel_axis] >= least_skipping_channels;
  }

  // `block` is of the filter, and `tile` of the result's pixels.
  static Window result_window(const Window& block, Window tile, Axis channels = outer_axis) {
    tile.first[group_axis] = block.first[group_axis];
    tile.count[group_axis] = block.count[group_axis];
    tile.first[channel_axis] = block.first[channels];
    tile.count[channel_axis] = block.count[channels];
    return tile;
  }

  Window image_window(const Window& block, const Window& tile) const {
    return halo.window(result_window(block, tile, channel_axis));
  }

  double sum_bytes(const Coordinates& block) const {
    const Index per_weight = tools.lanes == Lanes::pixels ? 2 * tools.vector() : 1;
    return double(block[outer_axis]) * double(block[group_axis]) * double(block[channel_axis]) *
           double(taps) * double(per_weight * tools.real_bytes);
  }

  Appraisal appraise_tile(const Coordinates& block, const Coordinates& tile) const {
    const Coordinates image = image_window({.count = block}, {.count = tile}).count;
    const Coordinates result = result_window({.count = block}, {.count = tile}).count;
    const double rows = double(block[channel_axis]) * double(taps);
    const double columns = double(block[outer_axis]) / double(tools.channels_per_vector());
    const double repeats = double(block[group_axis]) / double(tools.bundle());
    const double elements =
        row_phases.elements(image) + tile_elements(result, image_arrangement(tools.lanes));
    const double steps = pixels_in(tile) / double(tools.pixels_per_vector());
    const double tables = rows + steps;
    // Most vectors of pixels straddle two cache lines.
    const double product =
        (tools.lanes == Lanes::pixels ? 1.5 : 1) * cycles_to_multiply(rows, columns, steps);
    return {repeats * (50 + product) + 2 * tables + row_phases.cycles_to_sort(image) +
                cycles_to_move(correlation.shapes.image, image) +
                cycles_to_move(correlation.shapes.result, result),
            elements * double(tools.real_bytes) + tables * sizeof(Offsets)};
  }

  Halo halo;
  RowPhases row_phases;
  Index taps = 1;
  double visible_share = 1;
  bool skips_padding = false;
  Blocking blocks{};
  Blocking tiles{};
};

/// With lanes along the pixels.
ExecutablePtr make_pixel_gradient(const GradientSizes& sizes);

}  // namespace faltung::cpu
