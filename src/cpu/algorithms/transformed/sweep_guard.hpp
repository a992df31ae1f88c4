// Finds the weak results of a transformed sweep. A transform's error grows with its whole tile and
// the whole filter, while a result may be off only by a share of S, the sum of the magnitudes of
// its own terms. So a guard estimates the first from above and S from below, and a pixel is weak
// unless that clears all its results. A value that is not finite makes its whole tile weak.
#pragma once

#include <memory>

#include "cpu/algorithms/transformed/tiler.hpp"

namespace faltung::cpu {

/// How a sweep cuts its work. A stage is some of the image's channels under one tap in depth, and a
/// strip some of the result's.
struct SweepSizes {
  /// The most in a task.
  Index tiles;
  Index strips;
  /// In a stage and in a strip.
  Index stage_channels;
  Index strip_channels;
  Index channels;
  Index depth_taps;

  Index stages() const { return depth_taps * ceil_div(channels, stage_channels); }
  /// The same tiles, with the image's channels of a stage.
  Batch inputs_of(Batch batch, Index stage) const {
    batch.first_channel = stage / depth_taps * stage_channels;
    batch.channels = std::min(stage_channels, channels - batch.first_channel);
    return batch;
  }
};

/// One task, as its guard sees it.
struct GuardedTask {
  const Volume& image;
  /// Its tiles, and the result's channels.
  Batch results;
  /// What measure_filter wrote for its first stage and strip. The other strips follow.
  Pointer filter_norms;
  Index stage_stride;
  /// For each tile, a flag for each of Transform::results. They start as 0.
  std::uint8_t* weak;
  void* scratch;
};

/// A task measures each of its stages and strips before it screens.
class SweepGuard {
 public:
  virtual ~SweepGuard() = default;
  /// The elements that measure_filter writes.
  virtual Index filter_norm_count() const = 0;
  virtual void measure_filter(const Volume& taps, Pointer norms, void* scratch) const = 0;
  virtual void measure_image(const GuardedTask& task, Index stage, const Volume& tile,
                             Index row) const = 0;
  /// Before the epilogue. It may put exact values in the place of some.
  virtual void screen_sums(const GuardedTask& /*task*/, Index /*strip*/, const Volume& /*sums*/,
                           Index /*row*/) const {}
  virtual void screen_task(const GuardedTask& /*task*/) const {}
};

// Each takes its scratch memory from `own`, and keeps a reference to the tiler.

/// Bounds S by the norms of the pixels and of the taps, over their channels.
std::unique_ptr<const SweepGuard> make_norm_guard(const Tiler& tiler, const SweepSizes& sizes,
                                                  Ledger& own);
/// Bounds S by the result's own magnitude. That is weak evidence, so it needs sums in f64.
std::unique_ptr<const SweepGuard> make_result_guard(const Tiler& tiler, const SweepSizes& sizes,
                                                    Ledger& own);

}  // namespace faltung::cpu
