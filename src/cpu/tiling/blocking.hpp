// Cuts work into tasks that fit the cache and keep all threads busy.
#pragma once

#include <functional>

#include "cpu/tiling/volume.hpp"

namespace faltung::cpu {

/// What one task takes.
struct Appraisal {
  double cycles;
  double bytes;
};

struct Blocking {
  Coordinates size;
  Coordinates block;
  Appraisal task;

  Index tasks() const;
  /// Later axes vary faster. Blocks at the far edges are smaller.
  Window window(Index number) const;
  /// Until the last thread is done.
  double cycles(int threads) const;
};

struct BlockingLimits {
  /// Blocks are multiples of it. Sizes are rounded up to match the grain of a vector beforehand.
  Coordinates grain = all_ones;
  /// No block is larger, where this is above zero.
  Coordinates most = {};
  double bytes;
  int threads;
};

/// A block of up to that many pixels, a few rows high where the image has rows.
Coordinates usual_tile(const Coordinates& image, Index pixels);

/// Cuts where it costs least until a task fits, and then for as long as that saves time.
Blocking choose_blocking(const Coordinates& size, const BlockingLimits& limits,
                         const std::function<Appraisal(const Coordinates& block)>& appraise);

}  // namespace faltung::cpu
