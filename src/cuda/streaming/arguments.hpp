// The arguments of the streaming kernels, shared by the host and the device.
#pragma once

#include "algorithm/fold_geometry.hpp"
#include "cuda/device/arguments.hpp"
#include "cuda/device/window.hpp"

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

struct alignas(8) GroupStatistics {
  float mean;
  float inverse_deviation;
};

struct MomentArguments {
  const void* x;
  PixelWalk walk;
  /// A slot for each slice. Null if a single slice gives the means.
  MomentArray moments;
  void* means;
};

/// The two results are a mean and a variance, or the sums as they are.
enum class TotalKind : unsigned char { statistics, sums };

/// A result has `span` moments, which follow those of the result before.
struct TotalArguments {
  const Moments* moments;
  Index results;
  Index span;
  /// How many are behind a result.
  double values;
  TotalKind kind;
  double epsilon;
  /// Those that are not null are written.
  void* first;
  float* second;
  GroupStatistics* statistics;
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

/// See NormPass.
struct NormPassShape {
  static constexpr const char* name = "NormPassShape";

  int run;
  int activation;
  int is_gradient;
  int is_input_gradient;
  int has_scale;
  int has_addend;
  int has_addend_scale;
  int has_preactivation;
  int dys;
  int has_gate;
  int has_offset;
  int has_x_factor;
  int has_sums;
  int has_y;

  /// The pixels that a thread loads at once.
  constexpr int batch() const {
    return parts_of(8, 1 + has_addend + has_preactivation + dys + has_gate);
  }
};

struct NormPassArguments {
  PixelWalk walk;
  const void* x;
  const void* addend;
  const void* preactivation;
  const void* dys[2];
  int dy_pitches[2];
  ChannelFloats mean;
  ChannelFloats scale;
  ChannelFloats shift;
  ChannelFloats addend_scale;
  ChannelFloats gate;
  ChannelFloats offset;
  ChannelFloats x_factor;
  ChannelFloats constant;
  void* y;
  MomentArray moments;
  float slope;
};

inline constexpr int layer_gradient_threads = 128;

/// `lanes` threads share a pixel, and each holds `held` runs of its channels.
struct LayerGradientShape {
  static constexpr const char* name = "LayerGradientShape";

  int run;
  int lanes;
  int held;
};

struct LayerGradientArguments {
  const void* x;
  const void* dy;
  void* dx;
  Index pixels;
  int channels;
  NormArguments norm;
  /// A slot for each block.
  MomentArray moments;
};

/// `lanes` threads share a pixel. Each holds `held` runs of its channels, or with 0 reads them
/// again.
struct ChannelNormShape {
  static constexpr const char* name = "ChannelNormShape";

  int run;
  int lanes;
  int held;
  int kind;
  int activation;
};

struct ChannelNormArguments {
  const void* x;
  void* y;
  Index pixels;
  int channels;
  /// How often a block takes further pixels.
  int rounds;
  NormArguments norm;
  float slope;
};

/// A run lies along the channels, or else along a row. Then each channel counts as an image of the
/// walk, and each run as a pixel.
struct MapShape {
  static constexpr const char* name = "MapShape";

  int run;
  int is_along_channels;
  int addends;
  PrologueKind prologue;
};

struct MapAddend {
  const void* data;
  Strides strides;
  double factor;
};

struct MapArguments {
  /// With the sizes that it has after the join and the upsampling.
  Image x;
  PrologueArguments prologue;
  double slope;
  MapAddend addends[2];
  void* y;
  Strides y_strides;
  int pads[3];
  PixelWalk walk;
  /// Of y. The width counts the walk's pixels.
  Divisor channels;
  Divisor height;
  Divisor width;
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
