// The arguments of gemv.cuh, shared by the host and the device.
#pragma once

#include "cuda/device/arguments.hpp"

namespace faltung::cuda {

inline constexpr int gemv_threads = 128;
/// The runs of each factor that a thread has in flight.
inline constexpr int gemv_loads = 4;

struct GemvMatrix {
  const void* data;
  Index row_stride;
  Index channel_stride;
};

struct GemvArguments {
  /// A row of x or y is a sample, and a row of w an output channel.
  GemvMatrix x;
  GemvMatrix w;
  GemvMatrix y;
  GemvMatrix bias;
  int inputs;
  Divisor outputs;
  unsigned count;
  /// The threads that share an output, as a power of two up to a warp.
  int lane_bits;
  Epilogue epilogue;
};

}  // namespace faltung::cuda
