#include "cuda/tiling/by_phase.hpp"

#include <numeric>

#include "cuda/runtime/cost_model.hpp"
#include "problem/checked.hpp"
#include "runtime/backend.hpp"

namespace faltung::cuda {
namespace {

struct OutputPhase {
  Correlation correlation;
  /// Of its first output.
  Index offset_bytes = 0;
};

// The outputs from `first` on along one axis, a stride apart, and the taps that meet their inputs.
OutputPhase phase_along(OutputPhase phase, int axis, int first) {
  Correlation& c = phase.correlation;
  Window& window = c.axes[axis];
  const int step = std::exchange(window.upsample, 1);
  const int pad = floor_div(c.pads[axis] - first, step);
  c.filter.origin += (c.pads[axis] - first - pad * step) * c.filter.strides.space[axis];
  c.filter.strides.space[axis] *= step;
  c.pads[axis] = pad;
  window.taps /= step;
  Image& out = c.out.image;
  const Index offset = first * out.strides.space[axis] * c.element_bytes();
  phase.offset_bytes += offset;
  c.out.alignment = int(std::gcd<Index>(c.out.alignment, offset));
  c.out.dense_bytes = 0;
  out.space[axis] = ceil_div(out.space[axis] - first, step);
  out.strides.space[axis] *= step;
  return phase;
}

// None unless all have the same taps, and so suit the same configs.
std::vector<OutputPhase> output_phases_of(const Correlation& c) {
  const EpilogueKind kind = c.epilogue_kind();
  if (kind.has_addend + kind.has_moments + kind.saved_tensors != 0) return {};
  std::vector<OutputPhase> phases{{c}};
  for (int axis = 0; axis < 3; ++axis) {
    const Window& window = c.axes[axis];
    if (window.upsample == 1) continue;
    if (window.dilation != 1 || window.taps % window.upsample != 0 ||
        c.out.image.space[axis] < window.upsample) {
      return {};
    }
    for (const OutputPhase& whole : std::exchange(phases, {})) {
      for (int first = 0; first < window.upsample; ++first)
        phases.push_back(phase_along(whole, axis, first));
    }
  }
  if (phases.size() == 1 || !has_int_strides(phases[0].correlation.out.image.strides)) return {};
  return phases;
}

// Each phase has its own part of the workspace, for its packed filter.
class PhasesPlan final : public Executable {
 public:
  void add(ExecutablePtr plan, Index output_offset) {
    const std::size_t first = round_up(bytes_, Backend::allocation_alignment);
    bytes_ = first + plan->prepared_bytes();
    phases_.push_back({std::move(plan), output_offset, first});
  }

  std::size_t workspace_bytes() const override { return bytes_; }
  std::size_t prepared_bytes() const override { return bytes_; }
  bool reads_residual() const override { return true; }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    for (const Part& part : phases_) part.plan->run(part.of(tensors), part.in(workspace), stream);
  }

  void prepare(const void* w, void* prepared, void* workspace, Stream stream) const override {
    for (const Part& part : phases_) part.plan->prepare(w, part.in(prepared), workspace, stream);
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override {
    for (const Part& part : phases_) {
      Tensors own = part.of(tensors);
      own.w = part.in(const_cast<void*>(tensors.w));
      part.plan->run_prepared(own, workspace, stream);
    }
  }

 private:
  struct Part {
    Tensors of(Tensors tensors) const {
      tensors.residual = static_cast<const std::byte*>(old_output_of(tensors)) + output_offset;
      tensors.out = static_cast<std::byte*>(tensors.out) + output_offset;
      return tensors;
    }
    void* in(void* filters) const { return static_cast<std::byte*>(filters) + filter_offset; }

    ExecutablePtr plan;
    Index output_offset;
    std::size_t filter_offset;
  };

  std::vector<Part> phases_;
  std::size_t bytes_ = 0;
};

class AlsoByPhase final : public KernelFamily {
 public:
  AlsoByPhase(std::unique_ptr<const KernelFamily> whole, const std::vector<OutputPhase>& phases,
              const FamilyMaker& make)
      : whole_(std::move(whole)), flag_(std::ranges::count(whole_->naming().pattern, '{')) {
    for (const auto& [correlation, offset] : phases)
      phases_.emplace_back(make(correlation), offset);
  }

  Naming naming() const override { return {whole_->naming().pattern, ",by_phase"}; }

  std::vector<ConfigNumbers> candidates() const override {
    std::vector<ConfigNumbers> all = whole_->candidates();
    for (const ConfigNumbers& numbers : phases_.front().first->candidates())
      all.push_back(flagged(numbers, 1));
    return all;
  }

  std::optional<CostEstimate> estimate_of(const ConfigNumbers& numbers) const override {
    if (numbers.at(flag_) == 0) return whole_->estimate_of(numbers);
    std::optional<CostEstimate> total;
    for (const auto& [family, offset] : phases_) {
      const std::optional<CostEstimate> own = family->estimate_of(flagged(numbers, 0));
      if (!own) return std::nullopt;
      total = total ? CostEstimate{total->blocks, total->block, total->cost + own->cost,
                                   total->other_seconds + own->other_seconds + launch_seconds}
                    : own;
    }
    return total;
  }

  ExecutablePtr plan(Gpu& gpu, const ConfigNumbers& numbers) const override {
    if (numbers.at(flag_) == 0) return whole_->plan(gpu, numbers);
    const auto plan = std::make_shared<PhasesPlan>();
    for (const auto& [family, offset] : phases_)
      plan->add(family->plan(gpu, flagged(numbers, 0)), offset);
    return plan;
  }

 private:
  ConfigNumbers flagged(ConfigNumbers numbers, int value) const {
    numbers.at(flag_) = value;
    return numbers;
  }

  std::unique_ptr<const KernelFamily> whole_;
  /// The place of the suffix among a config's numbers.
  std::size_t flag_;
  std::vector<std::pair<std::unique_ptr<const KernelFamily>, Index>> phases_;
};

}  // namespace

std::unique_ptr<const KernelFamily> also_by_phase(const Correlation& correlation,
                                                  const FamilyMaker& make) {
  const std::vector<OutputPhase> phases = output_phases_of(correlation);
  if (phases.empty()) return make(correlation);
  return std::make_unique<AlsoByPhase>(make(correlation), phases, make);
}

}  // namespace faltung::cuda
