// The addresses that a range of one phase's pixels reads and writes, tap by tap.
#pragma once

#include "cpu/algorithms/indirect/patches.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {

/// What as many pixels after those add to the image that has been read, if that has no gaps.
NextBytes image_after(const PixelLister& lister, Range pixels);

class PixelTables {
 public:
  /// `joins` is for a correlation that joins_taps.
  PixelTables(const Correlation& correlation, Index most_taps, Index most_pixels, bool joins,
              Ledger& own);

  struct Listed {
    /// With all its channels.
    IndirectInput input;
    std::span<float*> outputs;
  };

  Listed list(const PixelLister& lister, Range pixels, void* scratch) const;
  /// Drops the pixels for which a tap is padding from its row of the table, and gives the others.
  std::span<float*> keep_visible(Index tap, std::span<float* const> outputs, void* scratch) const;
  /// The group's bias without gaps, of which those channels are valid. Null if there is none.
  const float* gather_bias(const PixelLister& lister, Range channels, void* scratch) const;
  const float* zeros() const { return zeros_.data(); }

  /// Where it gathers patches, those of their terms. Else null.
  const Index* offsets() const { return patches_ ? patches_->offsets().data() : nullptr; }

 private:
  std::optional<Patches> patches_;
  Index most_pixels_;
  bool joins_;
  std::vector<float> zeros_;
  Ledger::Entry inputs_;
  Ledger::Entry outputs_;
  Ledger::Entry visible_outputs_;
  Ledger::Entry bias_;
  // Joined taps of which some are padding.
  Ledger::Entry copies_;
};

}  // namespace faltung::cpu
