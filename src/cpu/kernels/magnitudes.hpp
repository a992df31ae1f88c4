// Norms of tiles and of filters, from which the guards of Winograd and the FFT bound their errors.
#pragma once

#include <span>

#include "cpu/kernels/loops.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cpu {

/// Rows of pixels that have whole vectors. Only `from` counts in the loops.
struct Pixels {
  Pointer data;
  Loop rows;
  Loop columns;
  Loop vectors;
};

/// Of one value for each channel: their sum, and their distance from their mean in the 2-norm.
struct Energy {
  double total;
  double spread;
};

struct DoubtfulPixel {
  Index pixel;
  double limit;
  std::uint8_t* is_weak;
};

/// Rows of what measure_lanes writes.
enum LaneRow : std::uint8_t { energy_row, peak_row, least_row, lane_rows };

/// Rows of what measure_taps writes, for each result channel. A row of floors and a row of deficits
/// follow for each tap. Over the image's channels, sum |w| |x| >= floor * sum |x| - deficit *
/// |x|_2.
enum TapRow : std::uint8_t {
  total_row,
  spread_row,
  /// How much more the weights of a tap add up than those with random signs would.
  coherence_row,
  tap_rows
};

/// What measure_taps wrote for some result channels, in each stage of the image's channels.
struct FilterNorms {
  Pointer data;
  /// `from` is where a vector's rows start, and `to` its place among the channels.
  std::span<const Offsets> vectors;
  Index row_stride;
  Loop stages;
  Index taps;
  /// For each channel: one over the sum of its floors, or 0 if all its weights are.
  Pointer scales;
};

/// The two norms of some pixels, in each stage.
struct PixelNorms {
  Pointer ones;
  Pointer twos;
  Index stage_stride;
  /// `from` is where each tap meets the first pixel.
  std::span<const Offsets> taps;
};

/// No sum of squares underflows to 0 unless all its values are 0.
struct MagnitudeKernels {
  /// For each lane of each vector: the sum of squares, and the largest and smallest magnitude.
  void (*measure_lanes)(const Pixels& pixels, Pointer rows);
  /// Writes each pixel's 1-norm and 2-norm, and returns the sums of squares of the channels. `room`
  /// holds one pixel. It spoils up to a vector after the 2-norms.
  Energy (*measure_pixels)(const Pixels& pixels, Pointer one_norms, Pointer two_norms,
                           Pointer room);
  /// The rows of a packed filter are its channels, and the columns its taps. `room` holds a vector
  /// for each channel.
  void (*measure_taps)(const Pixels& filter, Pointer rows, Pointer room);
  /// Fills in the scales, and writes for each stage and row the worst of the scaled channels: the
  /// least floor, and the most of the others. Returns the largest sum of floors, or NaN if a
  /// channel cannot be scaled.
  double (*reduce_taps)(const FilterNorms& filter, Pointer worst);
  /// The bound of TapRow by those, over the stages and taps, for `count` pixels and up to a vector
  /// more.
  void (*bound_pixels)(const PixelNorms& pixels, Index stages, Pointer worst, Pointer bounds,
                       Index count);
  /// Marks a pixel as weak unless its own bound in each scaled channel is at least its limit times
  /// the root of total * image.total + spread * image.spread, and `coherent_limit` times coherence
  /// * the root of image.total on top. The products are summed over the stages.
  void (*mark_weak_pixels)(const PixelNorms& pixels, const FilterNorms& filter, const Energy* image,
                           std::span<const DoubtfulPixel> doubtful, double coherent_limit);
  /// In place: a value's magnitude times its lane's scale, or minus the scale if that is not above
  /// 0.
  void (*scale_magnitudes)(const Pixels& pixels, Pointer scales);
  /// Moves the rows to the front in which a sum is below the row's limit, and counts them. A row
  /// has `width` sums at `to`, and its limit is at `to / width`.
  Index (*keep_short_rows)(std::span<Offsets> rows, Pointer sums, Index width, Pointer limits);
};

MagnitudeKernels magnitude_kernels(DType dtype);

}  // namespace faltung::cpu
