// Keeps a transformed filter gradient within the bound of each weight. The energies of the tiles
// give the transform's error. The magnitudes of a weight's own terms are then summed over scattered
// pieces of the pixels until they outweigh that, which mostly takes a few percent of them. A row,
// which is one tap of one channel of x, is summed again plainly if it does not get there.
#pragma once

#include "cpu/algorithms/transformed/tiler.hpp"
#include "cpu/tiling/blocking.hpp"

namespace faltung::cpu {

class GradientGuard {
 public:
  /// For blocks of the filter up to that size, whose points are summed over `batches` of `tiles`.
  /// It takes its scratch memory from `own`, and keeps a reference to the tiler.
  GradientGuard(const Tiler& tiler, const Coordinates& block, Index tiles, Index batches,
                Ledger& own);

  /// A block's energies start as zeros, and those of slices add up.
  Index energy_count() const { return result_lanes_ + depth_taps_ * image_lanes_; }
  void measure_result(const Volume& tile, double* energies, void* scratch) const;
  void measure_image(const Volume& tile, Index depth_tap, double* energies, void* scratch) const;

  /// It samples for up to `most_cycles`, and is false if the rest would take more than that again,
  /// unless it `must`. It spoils the energies.
  bool mend(const Parties& parties, const Window& block, const Volume& sums, double* energies,
            double most_cycles, bool must, void* scratch) const;

 private:
  struct Job;

  void add_energies(const Volume& tile, double scale, double* energies, void* scratch) const;
  bool set_scales(double* energies, void* scratch) const;
  void set_limits(const Volume& sums, const double* sizes, void* scratch) const;
  void raise_limits(Pointer weights, Index width, double size, double excess, Pointer limits) const;
  std::pair<Window, Window> windows_of(const Window& block, Index piece) const;
  double piece_cycles(const Job& job) const;
  void add_piece(const Job& job, Index piece, bool takes_magnitudes, bool accumulates) const;
  void sample(Job& job, double most_cycles) const;
  void sum_plainly(const Job& job, const Volume& sums) const;

  const Tiler& tiler_;
  const Toolkit& tools_;
  Index depth_taps_;
  Index result_lanes_;
  Index image_lanes_;
  /// Between the pixels of a piece. Where taps lie far apart it is their distance, which leaves no
  /// gaps between the pixels that they meet.
  Coordinates spacing_ = all_ones;
  /// The lattices of that spacing follow each other, and have whole pieces.
  Blocking pieces_;
  /// From one sampled piece to the next. It has no factor in common with their count.
  Index piece_step_;
  /// The least sum of magnitudes for each tap, over the size of a sum with random signs.
  std::vector<double> tap_limits_;
  double coherent_limit_;
  Ledger::Entry measures_;
  Ledger::Entry scales_;
  Ledger::Entry limits_;
  Ledger::Entry image_;
  Ledger::Entry result_;
  Ledger::Entry sums_;
  Ledger::Entry totals_;
  Ledger::Entry rows_;
  Ledger::Entry row_table_;
  Ledger::Entry column_table_;
  Ledger::Entry step_table_;
};

}  // namespace faltung::cpu
