// The arguments of the GPU kernels, shared by the host and the device.
#pragma once

#include "algorithm/direct_sums.hpp"
#include "problem/geometry.hpp"

namespace faltung::cuda {

struct SimpleArguments {
  /// Its image is x, or dy for backward-data, and null for the bias gradient.
  BlockSources sources;
  /// w, or dy for the filter and bias gradients.
  const void* second;
  const void* bias;
  void* out;
  Geometry geometry;
  OutputWalk walk;
  Epilogue epilogue;
  double input_slope;
};

inline constexpr int simple_threads = 256;

inline constexpr int copy_threads = 256;
inline constexpr int transposed_side = 64;

struct CopyAxis {
  Index extent = 1;
  Index to_stride = 0;
  Index from_extent = 1;
  Index from_stride = 0;
  Index shift = 0;
  Index bias_stride = 0;
};

struct CopyArguments {
  const void* from;
  void* to;
  const void* bias;
  Index count;
  /// The fastest first.
  CopyAxis axes[5];
  Epilogue epilogue;
};

/// Divides numbers below 2^31 with a multiplication and a shift.
struct Divisor {
  unsigned value = 1;
  unsigned multiplier = 1;
  unsigned shift = 0;
};

/// x or y, or a gradient of either.
struct Image {
  const void* data;
  Strides strides;
  int batch;
  int channels;
  int space[3];
};

/// A filter as a kernel meets it. `outer` is the channel that it writes and `channel` the one that
/// it reads, both within a group.
struct Filter {
  const void* data;
  Index origin;
  Index group_stride;
  Strides strides;
};

/// How many tiles cover each axis. The tiles of the batch take what is left of a tile's number.
struct Tiling {
  Divisor channels;
  Divisor space[3];
  /// The padding before each axis, with the window's lead.
  int pad[3];
  unsigned count;
};

/// Blocks go through a dense input in order. Each asks the L2 cache for the bytes of a later one,
/// so that memory stays busy while warps compute.
struct Lookahead {
  unsigned bytes_per_block;
  Index distance;
  Index end;
};

/// Unless it is null, the `depthwise` kernels and the adding of partials do nothing while it holds
/// 0.
using Gate = const unsigned*;

constexpr bool is_closed(Gate gate) { return gate != nullptr && *gate == 0; }

/// Of values and of their squares. In f64 their difference keeps the variance.
struct alignas(16) Moments {
  double sum;
  double squares;
};

/// Each channel's slots follow each other.
struct MomentArray {
  Moments* data = nullptr;
  Index image_stride = 0;
  Index channel_stride = 0;

  constexpr Moments& at(Index image, int channel, Index slot) const {
    return data[image * image_stride + channel * channel_stride + slot];
  }
};

/// Packed, for each channel, or with a stride for each sample too. Null if they are absent.
struct ChannelFloats {
  const float* data = nullptr;
  int image_stride = 0;
};

/// For an activation's gradient. Both tensors lie like the output, this many elements from it.
struct SavedArguments {
  Index offset = 0;
  Index preactivation_offset = 0;
  ChannelFloats mean;
  ChannelFloats scale;
  ChannelFloats shift;
};

/// What a PrologueKind leaves to run time.
struct PrologueArguments {
  float slope = 0;
  int first_size = 0;
  const void* second = nullptr;
  Strides second_strides;
  Coefficients scale;
  Coefficients shift;
};

struct NormArguments {
  float epsilon = 0;
  float factor = 1;
  Coefficients scale;
  Coefficients shift;
};

/// The same for an EpilogueKind.
struct BlockArguments {
  Coefficients scale;
  const void* addend = nullptr;
  Strides addend_strides;
  float gamma = 0;
  NormArguments norm;
  SavedArguments saved;
  MomentArray moments;
};

/// How the threads of `depthwise` share tiles out if they leave moments. Each keeps its channels.
struct SummingWalk {
  /// How many threads of a block take different channels.
  Divisor lanes;
  /// The blocks that share the `tiles` behind one result.
  Divisor slices;
  unsigned tiles = 0;
  /// The tiles of a thread.
  int rounds = 1;
};

/// A sweep is a forward or backward-data pass.
struct SweepArguments {
  Image in;
  Image out;
  Filter filter;
  Tiling tiling;
  int groups;
  const void* bias;
  Index bias_stride;
  Epilogue epilogue;
  Lookahead lookahead;
  Gate gate = nullptr;
  /// The elements from each output to what beta multiplies.
  Index old_offset = 0;
  PrologueArguments prologue = {};
  BlockArguments block = {};
  SummingWalk walk = {};
};

/// Where the blocks that split a long sum leave their partial sums: in the workspace in the compute
/// type, `stride` apart. A single partial may go straight to the caller's tensors, with a stride of
/// 0.
struct Partials {
  int count;
  Index stride;
  Filter weights;
  /// Null unless the bias gradient is wanted.
  void* biases;
  Index bias_stride;
  Epilogue epilogue;
};

/// For the filter and bias gradients. The tiling is that of dy, and its count omits the channels.
struct GradientArguments {
  Image x;
  Image dy;
  Tiling tiling;
  int groups;
  /// How many threads of a block take different channels.
  Divisor lanes;
  /// The blocks that share one tile of channels and one run of tiles.
  Divisor jobs;
  Partials partials;
  Gate gate = nullptr;
  PrologueArguments prologue = {};
};

inline constexpr int partial_threads = 256;
inline constexpr int packed_partial_run = 4;

/// A partial holds the weights without gaps, then the biases.
struct AddPartialsArguments {
  const void* partials;
  int count;
  Index stride;
  /// How many threads add to each sum.
  unsigned adders;
  unsigned weight_count;
  unsigned bias_count;
  void* weights;
  /// The fastest first.
  Divisor extents[5];
  Index strides[5];
  unsigned partial_strides[5];
  void* biases;
  Index bias_stride;
  Epilogue epilogue;
  Gate gate;
};

}  // namespace faltung::cuda
