// The sizes of Hopper's warpgroups, for the host and the device.
#pragma once

#include "cuda/device/window.hpp"

namespace faltung::cuda {

/// A warpgroup is the four warps of one wgmma.
inline constexpr int warpgroup_threads = 4 * warp_size;
inline constexpr int warpgroup_rows = 64;
/// Two barriers for each buffer of a pipeline lie in front of the buffers.
inline constexpr int barrier_bytes = 128;

}  // namespace faltung::cuda
