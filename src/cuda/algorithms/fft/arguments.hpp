// The arguments of the kernels around a Fourier transform.
#pragma once

#include "cuda/device/arguments.hpp"

namespace faltung::cuda {

inline constexpr int spectra_threads = 256;
inline constexpr int moves_per_thread = 4;

/// Position p of tile t holds element (t * advance + p - pad) / step of the tensor, if that is
/// whole and p is below `limit`.
struct PatchAxis {
  Divisor length;
  Divisor tiles;
  Divisor step;
  int advance;
  int pad;
  int limit;
  int size;
  Index stride;
};

/// Patches are the reals of the transforms, in f64: [outer][tile][middle][channel][position].
struct PatchArguments {
  void* tensor;
  void* patches;
  unsigned count;
  /// This many neighbouring threads take neighbouring positions. The next go on to the next
  /// channel, and the rest of a row comes after the channels.
  Divisor run;
  Divisor runs;
  Divisor channels;
  Divisor middles;
  PatchAxis axes[3];
  Index origin;
  Index channel_stride;
  Index middle_stride;
  Index outer_stride;
  const void* bias;
  Index bias_stride;
  Epilogue epilogue;
  /// For the output, which is left to a plain sum while this is open.
  Gate gate;
};

/// Strides in spectra.
struct SpectraOperand {
  void* data;
  Index kept_stride;
  Index group_stride;
  Index summed_stride;
};

/// At each frequency and in each group, out[row][column] is the sum of first[row][i] times the
/// conjugate of second[column][i]. The strides of `out` are those of its row, group and column.
struct SpectraArguments {
  SpectraOperand first;
  SpectraOperand second;
  SpectraOperand out;
  unsigned count;
  Divisor frequencies;
  Divisor column_tiles;
  Divisor groups;
  int rows;
  int columns;
  int summed;
};

/// A warp takes this many reals of one patch.
inline constexpr int segment_length = 512;

struct Segment {
  double peak;
  double energy;
  /// The positions in its patch of the first and last real that is not 0. Without one, last <
  /// first.
  int first;
  int last;
  int has_fraction;
};

/// The results that the transform cannot vouch for.
struct WeakList {
  /// Opens when there are more than `most_weak`.
  unsigned gate;
  unsigned count;
};

struct MeasureArguments {
  const double* patches;
  Segment* segments;
  /// Of all segments.
  unsigned count;
  Divisor segments_per_patch;
  int length;
  /// Null, or a list to empty.
  WeakList* weak;
};

/// Both operands hold their patches in the order of their spectra in `product`.
struct GuardArguments {
  SpectraArguments product;
  PatchArguments results;
  const double* patches[2];
  /// Of the two operands, and of the results or null. Without theirs, the largest result is taken
  /// to be as large as its terms allow.
  const Segment* segments[3];
  unsigned segment_count;
  Divisor segments_per_patch;
  /// The results' patches count as [outer][middle][inner], which is [row][group][column] in a sweep
  /// and [group][column][row] in a gradient.
  Divisor middles;
  Divisor inners;
  int is_gradient;
  /// Of a sweep's taps in a patch.
  Divisor taps[3];
  int tap_pitches[3];
  /// The largest error of a result, over the scale of its patch, and its limit over its magnitude.
  double error;
  double bound;
  double tone_error;
  double root_of_terms;
  /// The numbers of the reals follow it.
  WeakList* weak;
  unsigned most_weak;
};

}  // namespace faltung::cuda
