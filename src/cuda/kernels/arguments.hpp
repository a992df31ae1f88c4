// The arguments of the GPU kernels, shared by the host and the device.
#pragma once

#include "algorithm/direct_sums.hpp"
#include "problem/geometry.hpp"

namespace faltung::cuda {

struct SimpleArguments {
  /// x, or dy for backward-data. Null for the bias gradient.
  const void* first;
  /// w, or dy for the filter and bias gradients.
  const void* second;
  const void* bias;
  void* out;
  Geometry geometry;
  OutputWalk walk;
  Epilogue epilogue;
};

inline constexpr int simple_threads = 256;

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

/// Where the depthwise kernel finds its weights. In place is in the caller's own dense filter.
enum class DepthwiseWeights : unsigned char { packed, in_place, in_place_reversed };

/// A packed filter is [group of channel vectors][tap][vector][channel], in the compute type: a
/// warp's loads are contiguous, and each tap lies at a constant offset.
inline constexpr int vectors_per_filter_group = 32;

struct DepthwiseFilterArguments {
  const void* w;
  void* packed;
  int channels;
  int vector;
  int taps[3];
  Index origin;
  Strides strides;
};

struct DepthwiseAxisArguments {
  int in;
  int out;
  int pad;
  /// The first tile starts at this output, 0 or just below.
  int first;
  unsigned tiles;
};

struct DepthwiseArguments {
  const void* in;
  const void* filter;
  const void* bias;
  void* out;
  unsigned threads;
  unsigned channel_vectors;
  DepthwiseAxisArguments axes[3];
  Strides in_strides;
  Strides out_strides;
  Index bias_stride;
  Epilogue epilogue;
};

}  // namespace faltung::cuda
