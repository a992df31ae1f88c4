// The arguments of the kernels around a Fourier transform.
#pragma once

#include "cuda/kernels/arguments.hpp"

namespace faltung::cuda {

inline constexpr int spectra_threads = 256;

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

/// Patches are the reals of the transforms: [outer][tile][middle][channel][position].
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

}  // namespace faltung::cuda
