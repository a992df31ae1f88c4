// What the kernel of the bias gradient knows when it compiles.
#pragma once

namespace faltung::cuda {

inline constexpr int sums_threads = 128;

/// A thread moves `channels` or `columns` elements at once.
struct SumsShape {
  static constexpr const char* name = "SumsShape";

  int channels = 1;
  int columns = 1;
  int is_planar = 0;
  /// Those that it starts before it waits for one.
  int loads = 1;
  /// The sums are written in the compute type.
  int is_widened = 0;
};

}  // namespace faltung::cuda
