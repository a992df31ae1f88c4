// Computes the weak pixels of a transformed sweep again, as plain sums.
#pragma once

#include "cpu/algorithms/transformed/sweep_guard.hpp"

namespace faltung::cpu {

class SweepRepair {
 public:
  /// It takes its scratch memory from `own`, and keeps a reference to the tiler.
  SweepRepair(const Tiler& tiler, const SweepSizes& sizes, Ledger& own);

  // `weak` is that of a GuardedTask.
  /// 0 if no pixel is weak.
  double cycles(const Batch& results, const std::uint8_t* weak) const;
  void run(const Parties& parties, const Destination& destination, const Batch& results,
           const std::uint8_t* weak, void* scratch) const;

 private:
  Index tile_results() const { return tiler_.transform.results[0] * tiler_.transform.results[1]; }
  bool has_weak(const std::uint8_t* weak, Index row) const;
  Volume sums_of(const Batch& results, Index pixels, void* scratch) const;
  void add_stage(const Parties& parties, const Batch& results, Index stage,
                 const std::uint8_t* weak, void* scratch) const;

  const Tiler& tiler_;
  const Toolkit& tools_;
  SweepSizes sizes_;
  /// Of the image under one tile, in one stage.
  Coordinates tile_;
  Ledger::Entry image_;
  Ledger::Entry taps_;
  Ledger::Entry sums_;
  Ledger::Entry finishing_room_;
  Ledger::Entry row_table_;
  Ledger::Entry column_table_;
  Ledger::Entry step_table_;
};

}  // namespace faltung::cpu
