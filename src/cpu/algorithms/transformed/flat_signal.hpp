// A correlation of up to three axes as the convolution of two flat signals. Rows and planes follow
// each other with the zeros of one side's padding between them, which also serve the other side.
#pragma once

#include <algorithm>

#include "cpu/kernels/four_step.hpp"
#include "cpu/kernels/roots.hpp"
#include "cpu/tiling/correlation.hpp"
#include "problem/checked.hpp"

namespace faltung::cpu {

/// For a stride and a dilation of 1, and less padding than taps.
struct FlatSignal {
  explicit FlatSignal(const Correlation& correlation) {
    const Parties& shapes = correlation.shapes;
    Index length = 1;
    for (const Axis axis : {x_axis, y_axis, z_axis}) {
      const Index taps = shapes.filter.size[axis];
      const Index start = correlation.along(axis).phases[0].start;
      pitch[axis] = length;
      length = checked_mul(length, std::max({shapes.image.size[axis] - std::min<Index>(start, 0),
                                             start + shapes.result.size[axis] + taps - 1, taps}));
      reach += (taps - 1) * pitch[axis];
      first_result += (start + taps - 1) * pitch[axis];
    }
    // Nearly square, so that a panel of either side stays in the cache.
    const Index half = ceil_div<Index>(length, 2);
    const auto side = static_cast<Index>(std::sqrt(double(half)));
    for (Index height = smooth_size(side / 2, panel_width); rows == 0 || height <= side;
         height = smooth_size(height + 1, panel_width)) {
      const Index width = smooth_size(ceil_div(half, height), panel_width);
      if (rows == 0 || height * width <= rows * columns)
        std::tie(rows, columns) = std::pair(height, width);
    }
  }

  Index length() const { return 2 * rows * columns; }
  /// With zeros up to a whole row of the matrix.
  Index filter_length() const { return round_up(reach, columns); }
  Index offset_of(const Coordinates& at) const {
    return at[z_axis] * pitch[z_axis] + at[y_axis] * pitch[y_axis] + at[x_axis];
  }

  Coordinates pitch{};
  /// The filter's length. It lies back to front.
  Index reach = 1;
  /// The result at p sums the image from p - reach + 1 to p.
  Index first_result = 0;
  /// See FourStep.
  Index rows = 0;
  Index columns = 0;
};

}  // namespace faltung::cpu
