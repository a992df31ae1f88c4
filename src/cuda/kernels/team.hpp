// The sizes of Hopper's teams, for the host and the device.
#pragma once

#include "cuda/kernels/window.hpp"

namespace faltung::cuda {

/// A team is the four warps of one wide product.
inline constexpr int team_threads = 4 * warp_size;
inline constexpr int team_rows = 64;
/// Two barriers for each buffer of a ring lie in front of the buffers.
inline constexpr int barrier_bytes = 128;

}  // namespace faltung::cuda
