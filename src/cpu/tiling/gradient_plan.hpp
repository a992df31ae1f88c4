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
    Index number;
    Index begin;
    Index end;
  };

  /// One block of the filter, in one run.
  struct Task {
    const Parties& parties;
    Window block;
    Index number;
    /// A tile of the block.
    Volume sums;
    void* workspace;
    void* scratch;
  };

  /// `blocks` cuts the filter's channels and groups. Its x axis stands for the pixels, and says how
  /// many slices to make of their `pieces`.
  GradientPlan(Correlation correlation, const Toolkit& tools, const Blocking& blocks, Index pieces,
               int threads);

  /// Fills the task's sums.
  virtual void sum(const Task& task, Slice slice) const = 0;
  /// May change the sums of all slices, before their epilogue. False abandons the run.
  virtual bool review(const Task& /*task*/) const { return true; }

  /// False if it was abandoned, which leaves some of the output written.
  bool run_tasks(const Tensors& tensors, void* workspace) const;
  Index slices() const { return slices_; }
  Index block_count() const { return blocks_.tasks(); }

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
