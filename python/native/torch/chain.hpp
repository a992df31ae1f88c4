// Blocks that run one after the other in one call. Python has laid out their tensors.
#pragma once

#include <bit>
#include <memory>
#include <variant>

#include "exchange.hpp"
#include "tally.hpp"

namespace faltung::python {

/// Where a tensor lies, from one of the addresses that each run is given.
struct ChainPlace {
  std::size_t base = 0;
  std::size_t offset = 0;
  /// The bytes from one slice of the batch to the next.
  std::size_t slice_step = 0;
};

/// A block, before its algorithm is chosen.
struct ConvolutionStep {
  Engine engine;
  Problem problem;
  /// For each row of the problem's table.
  std::vector<ChainPlace> places;
  /// What beta multiplies, unless that lies in the output already.
  std::optional<std::pair<ChainPlace, TensorDesc>> residual;
  std::shared_ptr<Tally> tally;
  /// From where the shared buffer is free during this step, if that is to be its workspace.
  std::optional<std::size_t> free_offset;
};

/// The memory of all values that are neither inputs nor outputs.
struct SharedBuffer {
  std::uintptr_t address = 0;
  std::size_t bytes = 0;
  /// Where the workspace of the sequences and the streaming steps starts.
  std::size_t workspace_offset = 0;

  void* at(std::size_t offset) const { return std::bit_cast<void*>(address + offset); }
  void* workspace() const { return at(workspace_offset); }
};

struct StreamingStep {
  StreamingPlan plan;
  std::vector<ChainPlace> places;
};

using ChainStep = std::variant<ConvolutionStep, StreamingStep>;

/// Steps that all run on one slice of the batch before any runs on the next, so that their tensors
/// stay in the cache.
struct SlicedSteps {
  std::size_t begin = 0;
  std::size_t end = 0;
  std::size_t slices = 1;
};

/// The steps from `begin` to before `end`, which run as one Sequence.
using StepRange = std::pair<std::size_t, std::size_t>;

/// It does not change, so threads may share it.
class Chain {
 public:
  Chain(const Exchange& exchange, Device device, std::vector<ChainStep> steps, SlicedSteps sliced,
        const std::vector<StepRange>& sequences);

  /// Asks the engine for each convolution's plan, which counts as a call. Gives those that differ
  /// from the chain's, and those of the `outdated` steps. A step of a sequence has none, and is
  /// given when it lacks its filter.
  std::vector<std::pair<std::size_t, std::optional<Plan>>> new_picks(
      const std::vector<std::size_t>& outdated) const;
  /// A copy that runs that plan for a step. A `filter` other than 0 is prepared for it.
  Chain with_pick(std::size_t step, const std::optional<Plan>& pick, std::uintptr_t filter) const;
  /// That of the sequences and the streaming steps.
  std::size_t workspace_bytes() const;
  /// A shared buffer of this size also holds the workspace of the picks, so that it adds to the
  /// peak only what the values leave no room for.
  std::size_t bytes_with_workspace() const { return bytes_with_workspace_; }
  void run(const std::vector<std::uintptr_t>& bases, SharedBuffer shared) const;
  /// One step of a chain without slices.
  void run_step(std::size_t step, const std::vector<std::uintptr_t>& bases,
                std::uintptr_t workspace, Stream stream) const {
    run_steps(step, step + 1, {bases, {workspace}, stream});
  }
  std::size_t size() const { return plans_.size(); }
  /// After a wait, brings the tallies up to date in which tuning was pending.
  void note_picks() const;

 private:
  struct Plans {
    std::optional<Plan> pick;
    /// Tallies get the other, so that they keep no filter alive.
    std::optional<Plan> prepared;
  };
  struct Fused {
    StepRange steps;
    Sequence sequence;
  };
  /// Where a run's tensors are, in one slice of the batch.
  struct Addresses {
    void* of(const ChainPlace& place) const;
    Tensors of(const ConvolutionStep& step) const;

    const std::vector<std::uintptr_t>& bases;
    SharedBuffer shared;
    Stream stream;
    std::size_t slice = 0;
  };

  ConvolutionStep& convolution(std::size_t step) const;
  /// Its place among the sequences, or their count.
  std::size_t sequence_of(std::size_t step) const;
  std::size_t end_of_workspaces() const;
  void run_steps(std::size_t begin, std::size_t end, const Addresses& addresses) const;
  void run_convolution(std::size_t number, const Addresses& addresses) const;
  void run_plan(const ConvolutionStep& step, const Plan& plan, Tensors tensors,
                const Addresses& addresses) const;
  void run_sequence(const Fused& fused, const Addresses& addresses) const;

  Exchange exchange_;
  Device device_;
  std::shared_ptr<std::vector<ChainStep>> steps_;
  SlicedSteps sliced_;
  std::vector<std::shared_ptr<const Plans>> plans_;
  std::vector<Fused> sequences_;
  std::size_t bytes_with_workspace_ = 0;
};

void bind_chains(nb::module_& module);

}  // namespace faltung::python
