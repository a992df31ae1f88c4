// The size and the speed of a GPU, as far as configs and their estimates depend on them.
#pragma once

namespace faltung::cuda {

/// What the driver reports.
struct GpuAttributes {
  /// Such as 90.
  int architecture;
  int multiprocessors;
  int shared_bytes_per_block;
  int l2_bytes;
  int kilohertz;
  int memory_kilohertz;
  int memory_bus_bits;
  /// How many times slower f64 is than f32.
  int f64_ratio;
};

/// Per second, and on the high side of what kernels reach.
struct Rates {
  double bytes;
  /// Of the CUDA cores, in f32 and in f64.
  double plain_flops;
  double double_flops;
  /// For two-byte types.
  double tensor_flops;
};

struct GpuLimits : GpuAttributes {
  explicit GpuLimits(const GpuAttributes& attributes);

  /// Under load.
  double cycles_per_second;
  /// Of a multiprocessor, for a kernel that is mostly f32 arithmetic.
  double instructions_per_cycle;
  /// How many times longer a warp's product takes on the tensor cores than on Hopper's.
  double tensor_slowdown;
  Rates rates;
};

}  // namespace faltung::cuda
