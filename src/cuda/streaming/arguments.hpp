// The arguments of the streaming kernels, shared by the host and the device.
#pragma once

#include "algorithm/fold_geometry.hpp"
#include "cuda/device/arguments.hpp"

namespace faltung::cuda {

inline constexpr int streaming_threads = 256;

/// How blocks share packed nhwc images. A block takes some channels of a slice of one image's
/// pixels. Its threads form rows, with a pixel for each row and a run of channels for each lane.
struct PixelWalk {
  int channels;
  int lanes;
  int rows;
  int slice_pixels;
  Divisor channel_tiles;
  Divisor slices;
  Index pixels;
};

/// Of values and of their squares. In f64 their difference keeps the variance.
struct alignas(16) Moments {
  double sum;
  double squares;
};

struct alignas(8) GroupStatistics {
  float mean;
  float inverse_deviation;
};

struct MomentArguments {
  const void* x;
  PixelWalk walk;
  /// By image, channel and slice. Null if a single slice gives the means.
  Moments* moments;
  /// The mean of each channel, or else the statistics of each group.
  void* means;
  GroupStatistics* statistics;
  /// Of all images.
  Index groups;
  /// The moments and the values of a group.
  Index group_moments;
  double group_values;
  double epsilon;
};

struct NormalizeArguments {
  const void* x;
  void* y;
  PixelWalk walk;
  /// Null without a norm.
  const GroupStatistics* statistics;
  int groups;
  Divisor group_channels;
  Coefficients scale;
  Coefficients shift;
  float slope;
};

inline constexpr int most_fold_terms = 8;
/// All arguments of a kernel may take 4 KiB.
inline constexpr int most_fold_jobs = 12;

/// A block takes `rows` output channels, and a thread a run of input channels under one tap.
struct FoldJob {
  const void* w;
  void* folded;
  void* bias;
  FoldTerm terms[most_fold_terms];
  int term_count;
  FoldGeometry geometry;
  int rows;
  bool has_runs;
  bool reads_runs;
  /// Both filters have the same strides, and their channels follow each other as whole runs.
  bool is_flat;
  Divisor runs;
  Divisor row_runs;
  Divisor taps[3];
};

inline constexpr int fold_run = 8;
/// The runs of a flat job that a thread has in flight.
inline constexpr int fold_loads = 4;

struct FoldArguments {
  /// Apart from the jobs, so that a block finds its own with one miss of the constant cache.
  unsigned end_blocks[most_fold_jobs];
  FoldJob jobs[most_fold_jobs];
};

static_assert(sizeof(FoldArguments) <= 4096);

}  // namespace faltung::cuda
