// Seeded random problems that between them use every feature of Problem.
#pragma once

#include <cstdint>

#include "faltung/problem.hpp"

namespace faltung::test {

enum class Flavour : std::uint8_t {
  /// Small, with any geometry, view and epilogue, empty ones too.
  anything,
  /// Packed, with channels in eights, as fast vendor kernels want them.
  tidy,
  /// Channels last, one channel per group, with filters up to long ones.
  depthwise,
  /// Enough rows, columns and depth to cross the cache blocks of a matrix product.
  large,
  /// Many groups of a few channels each, in any layout.
  narrow,
  /// What Winograd and the FFT take: no stride, and filters of three taps or of many.
  transformable,
  /// Depthwise in any layout and pass, with multipliers, on images of several tiles.
  banded,
  /// Groups of up to 48 channels in the tensor cores' types, on images of several tiles.
  bundled,
  /// The same with groups of 16 to 136 channels.
  wide,
  /// One group in the tensor cores' types, with a few channels in or out. Some are patches.
  thin,
  /// One group and one tap, mostly packed and without stride or padding.
  pointwise,
};

Problem random_problem(Flavour flavour, std::uint64_t seed);

}  // namespace faltung::test
