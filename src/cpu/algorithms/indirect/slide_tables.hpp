// The addresses that a piece of one row of a depthwise layer's results reads.
#pragma once

#include "cpu/algorithms/indirect/indirect.hpp"
#include "cpu/kernels/indirect_slide.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {

/// The length of pieces whose rows of the image stay in the cache for the next row of results. They
/// are about equal, and may have one of the kernels' widths.
Index piece_for(Index results, Index channels);

/// The first result of a piece. Pieces that lie above each other follow each other.
Coordinates place_of_piece(const Coordinates& results, Index piece, Index number);

inline Index count_pieces(const Coordinates& results, Index piece) {
  return results[outer_axis] * results[z_axis] * ceil_div(results[x_axis], piece) * results[y_axis];
}

class SlideTables {
 public:
  SlideTables(const Correlation& correlation, Index most_results, Ledger& own,
              bool makes_runs = true);

  /// For that many results from `place` on.
  SlideInput list(const PixelLister& lister, const Coordinates& place, Index count,
                  void* scratch) const;
  /// Adds what the next piece reads. The hardware does not foresee it, since a kernel goes through
  /// many pixels side by side.
  void list_next(const PixelLister& lister, Coordinates place, Index piece, SlideInput& input,
                 void* scratch) const;
  const float* zeros() const { return zeros_.data(); }

 private:
  static constexpr Index most_next_rows = 2;

  Index lanes_ = indirect_kernels().lanes;
  bool makes_runs_;
  Index all_taps_ = 0;
  std::vector<float> zeros_;
  Ledger::Entry inputs_;
  Ledger::Entry rows_;
  Ledger::Entry next_rows_;
};

}  // namespace faltung::cpu
