// Runs a sequence of layers in bands of rows. A task goes through one band of the last result. Each
// layer before that adds just the rows that the next one lacks, to a ring of its latest rows. So
// only the rows at a band's two ends are computed twice. Cores can differ in speed, so two tasks
// start at the ends of a double band, and go on until they meet.
#pragma once

#include "cpu/algorithms/indirect/indirect.hpp"
#include "cpu/tiling/tasks.hpp"
#include "faltung/sequence.hpp"

namespace faltung::cpu {

class Bands {
 public:
  /// The default config of `indirect` must take each problem.
  Bands(const std::vector<Problem>& problems, int threads);

  const RowPlan& plan_of(std::size_t layer) const { return *layers_[layer].plan; }
  std::size_t workspace_bytes() const { return team_.workspace_bytes(); }
  /// The time of its arithmetic, over that of layers which each share all threads.
  double work_ratio() const;
  /// The rings, tables and filters, which a thread goes through again for each few rows.
  double working_bytes() const;
  /// Whether it goes through them just once.
  bool has_one_step() const { return has_one_step_; }
  void run(const SequenceTensors& tensors, std::span<const std::shared_ptr<void>> filters,
           void* workspace) const;

 private:
  struct Layer {
    /// The rows of the image under some of the result.
    Range image_rows(Range rows) const;
    Index height() const { return correlation.shapes.result.size[y_axis]; }

    Correlation correlation;
    std::shared_ptr<const RowPlan> plan;
    double flops;
    /// Of its result. The last layer has none.
    Index ring_rows = 0;
    Ledger::Entry ring = {};
  };

  /// What a task knows of a layer.
  struct Progress {
    RowJob job;
    bool is_rising;
    /// The rows from the task's start up to this edge are done.
    Index edge;
  };

  void run_task(std::span<Progress> layers, Range band, Index& rows_left, void* scratch) const;
  Index samples() const { return layers_.back().correlation.shapes.result.size[outer_axis]; }
  RowJob job_of(std::size_t number, const SequenceTensors& tensors, void* scratch) const;
  void add_rows(std::span<Progress> layers, Range rows, void* scratch) const;

  std::vector<Layer> layers_;
  Team team_;
  bool has_one_step_;
  Index step_rows_;
  // Of each sample.
  Index bands_;
  // In each band or double band: 1 or 2.
  Index tasks_per_band_;
  Ledger::Entry rows_left_;
  Ledger::Entry plan_scratch_;
  Ledger::Entry progress_;
};

}  // namespace faltung::cpu
