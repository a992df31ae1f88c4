// Multiplies a task's spectra in f32 one point after the other, so that each is read just once. In
// each point of the filter's spectrum, the strips follow each other with no gaps.
#pragma once

#include "cpu/algorithms/transformed/tiler.hpp"
#include "cpu/kernels/pointwise.hpp"

namespace faltung::cpu {

class PointProducts {
 public:
  struct Job {
    Spectrum image;
    /// Of the first strip.
    Spectrum filter;
    Spectrum sums;
    Index tiles;
    /// Of the image.
    Index channels;
    Index strips;
    bool accumulates;
  };

  /// A strip of the filter has `strip_rows` of `strip_width` channels.
  PointProducts(Index points, Index strip_rows, Index strip_width, Index most_tiles, Ledger& own);

  void run(const Job& job, void* scratch) const;

 private:
  Index points_;
  Index strip_width_;
  Index strip_stride_;
  PointwiseKernel multiply_ = pointwise_kernel();
  Ledger::Entry inputs_;
  Ledger::Entry outputs_;
};

}  // namespace faltung::cpu
