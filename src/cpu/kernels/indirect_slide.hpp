// The kernels of indirect.hpp's kind for depthwise layers. A pixel that is loaded serves all the
// taps along its row that meet it.
#pragma once

#include "cpu/kernels/indirect.hpp"

namespace faltung::cpu {

/// The image under some results along a row. Where the channels do not fill the last vector, that
/// overlaps the one before it.
struct SlideInput {
  /// Addresses along x. A run of neighbouring taps has a column for each pixel of the image, and a
  /// single tap one for each result.
  struct Row {
    const float* const* inputs;
    /// Of its first tap, in a vector's filter.
    Index offset;
  };

  std::span<const Row> runs = {};
  std::span<const Row> single_taps = {};
  /// 3, 5 or 7.
  Index run_taps = 3;
  /// From one result to the next, in the columns of a run: 1 or 2.
  Index result_step = 1;
  /// A filter lies by vector and tap, with this many elements for each vector.
  Index vector_stride = 0;
  /// For each row of the image that the next row of results adds, its start under this one.
  std::span<const std::uintptr_t> next_rows = {};
  /// The start of those results, or 0.
  std::uintptr_t next_results = 0;
};

struct IndirectSlide {
  SlideInput input;
  /// The results that are summed at once, from slide_widths. It divides the output's pixels.
  Index width;
  const float* filter;
  IndirectOutput output;
};

/// Adds a row's terms to the gradient of the filter.
struct IndirectSlideGradient {
  SlideInput input;
  std::span<float* const> dy;
  Range channels;
  float* sums;
};

inline constexpr std::array<Index, 3> slide_widths{8, 7, 4};
inline constexpr int stream_width = 2;
/// A gradient's sums grow once for this many results, and once for each that is left over.
inline constexpr Index gradient_width = 7;

struct IndirectSlideKernels {
  void (*slide)(const IndirectSlide&);
  /// It has the stream_width, and takes no runs. It loads a pixel again for each tap, but goes
  /// through memory in order.
  void (*stream)(const IndirectSlide&);
  void (*add_gradient)(const IndirectSlideGradient&);
};

/// bf16 has `slide` alone, whose filter is f32.
IndirectSlideKernels indirect_slide_kernels(DType dtype = DType::f32);

}  // namespace faltung::cpu
