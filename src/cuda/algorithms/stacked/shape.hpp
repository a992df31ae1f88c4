// What the stacked kernels know when they compile.
#pragma once

#include "cuda/algorithms/dense/shape.hpp"

namespace faltung::cuda {

/// The rows of a product are eight runs of eight pixels. Those lie along one of these.
inline constexpr int across_images = 0;
inline constexpr int across_rows = 1;
inline constexpr int across_width = 2;

struct StackedShape {
  static constexpr const char* name = "StackedShape";

  /// Of the convolution within a plane. Its columns are the output channels of one tap. In a sweep,
  /// its input tile is the block's, and its windows and its output tile are a warpgroup's. The
  /// window along the planes has those whose moments are added up together.
  DenseShape plane;
  /// Along which the planes follow each other, and the filter's taps on it.
  int axis = 0;
  int taps = 1;
  /// The warpgroups lie side by side in that direction too.
  int across = across_rows;
  /// The buffers of one plane.
  int rounds = 1;

  constexpr int columns() const { return taps * plane.columns; }
  constexpr int product_width() const { return across == across_width ? warpgroup_rows : 8; }
  /// From one run of eight pixels to the next.
  constexpr int eight_step(const SharedTile& tile) const {
    if (across == across_images) return tile.image_pitch;
    return across == across_rows ? tile.pitches[1] : 8 * tile.pitches[2];
  }
  /// From one warpgroup's inputs to the next one's.
  constexpr int warpgroup_step() const {
    return 8 * eight_step(plane.in) * (across == across_width ? plane.products : 1);
  }

  /// The weights are [round][step][chunk][column], in chunks of input channels.
  constexpr int weight_chunks() const { return rounds * plane.steps() * 2 * columns(); }
  /// After the buffers come the output tiles, the weights, and two floats for each channel.
  constexpr int weights_and_terms_bytes() const { return 16 * weight_chunks() + 8 * plane.columns; }

  /// A gradient's rows. Its last warpgroup has the products that the others leave.
  constexpr int gradient_eights() const { return plane.in.channels / 8 * plane.taps(); }
  constexpr int last_gradient_products() const {
    return parts_of(gradient_eights(), 8) - (plane.warpgroups - 1) * plane.products;
  }
};

/// The same for the kernel that packs the filter.
struct StackedFilter {
  static constexpr const char* name = "StackedFilter";

  Window axes[3];
  int axis = 0;
  /// The output channels of a block, and the input channels with their padding.
  int outputs = 8;
  int inputs = 16;
};

}  // namespace faltung::cuda
