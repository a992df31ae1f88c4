// A pass in the one form that the CPU's algorithms take: a filter slides over an image and gives a
// result. For backward-data the image is dy, and the result dx.
#pragma once

#include <vector>

#include "cpu/tiling/tile_packer.hpp"
#include "faltung/problem.hpp"

namespace faltung::cpu {

/// The results at `phase + i * period` all use the same evenly spaced taps, which spares a strided
/// backward-data from multiplying zeros.
struct Phase {
  /// Result i and tap t meet the image at start + i * image_step + t * tap_step.
  Index start;
  Index taps;
  /// Tap t is at first_tap + t * filter_step in the filter.
  Index first_tap;
};

struct CorrelationAxis {
  Index period = 1;
  Index image_step = 1;
  Index tap_step = 1;
  Index filter_step = 1;
  std::vector<Phase> phases;
};

/// A volume for each of the three, with the addresses of one run.
struct Parties {
  Volume image;
  Volume filter;
  Volume result;
  std::optional<Volume> bias;
};

struct Correlation {
  /// `from_dy` makes dy the image. Backward-data needs it, and backward-filter may have it.
  Correlation(const Problem& problem, bool from_dy);
  explicit Correlation(const Problem& problem)
      : Correlation(problem, problem.pass() == Pass::backward_data) {}

  Parties bind(const Tensors& tensors) const;
  const CorrelationAxis& along(Axis axis) const { return axes[axis - z_axis]; }
  Index phase_count() const;
  /// The phase on each spatial axis, with that of x varying fastest.
  Coordinates phase_numbers(Index number) const;
  /// The share of a phase's taps on that axis that are no padding.
  double visible_share(Axis axis, Index phase) const;
  /// From a window that counts the results of one phase.
  Window all_phases(Window block) const;
  /// Where pixels that follow each other in memory are all treated alike, makes them one axis.
  void merge_plain_axes();

  Pass pass;
  DType dtype;
  bool from_dy;
  Epilogue epilogue;
  /// These three are for an algorithm that says it takes them.
  PaddingMode padding_mode;
  bool has_scale;
  bool has_wide_bias;
  /// Without addresses.
  Parties shapes;
  Index filter_origin = 0;
  std::array<CorrelationAxis, 3> axes;
};

/// What Correlation::phase_count would be. That many are listed, so ask first.
double count_phases(const Problem& problem);

/// At most this many terms of a forward or backward-data result come from the image, not its
/// padding.
double count_terms(const Problem& problem);

inline Index real_bytes_of(DType dtype) { return dtype == DType::f64 ? 8 : 4; }

}  // namespace faltung::cpu
