// The frame of a backward-filter plan. A task sums one block of the filter over one slice of the
// pixels. Slices are then added in a fixed order, so the result does not depend on timing.
#pragma once

#include "algorithm/algorithm.hpp"
#include "cpu/tiling/blocking.hpp"
#include "cpu/tiling/tasks.hpp"
#include "cpu/tiling/toolkit.hpp"

namespace faltung::cpu {

class GradientPlan : public Executable {
 public:
  std::size_t workspace_bytes() const override { return team.workspace_bytes(); }
  void run(const Tensors& tensors, void* workspace, Stream stream) const override;

 protected:
  /// Consecutive pieces of the pixels.
  struct Slice {
    Index begin;
    Index end;
  };

  /// `blocks` cuts the filter's channels and groups. Its x axis stands for the pixels, and says how
  /// many slices to make of their `pieces`.
  GradientPlan(Correlation correlation, const Toolkit& tools, const Blocking& blocks, Index pieces,
               int threads);

  /// Fills `sums`, a tile of that window of the filter.
  virtual void sum(const Parties& parties, const Window& block, Slice slice, const Volume& sums,
                   void* scratch) const = 0;

  Correlation correlation;
  Toolkit tools;
  Team team;

 private:
  Window filter_window(Index block) const;

  Blocking blocks_;
  Index pieces_;
  Index slices_;
  Index sum_elements_;
  Ledger::Entry sums_;
  Ledger::Entry finishing_room_;
};

}  // namespace faltung::cpu
