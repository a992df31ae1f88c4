// The one interface behind our kernels, vendor libraries and rewrites.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "faltung/device.hpp"
#include "faltung/problem.hpp"
#include "problem/operands.hpp"

namespace faltung {

/// A planned run. It allocates no device memory, compiles nothing and never synchronises.
class Executable {
 public:
  virtual ~Executable() = default;
  virtual std::size_t workspace_bytes() const { return 0; }
  /// `workspace` is aligned to Backend::allocation_alignment and holds leftovers.
  virtual void run(const Tensors& tensors, void* workspace, Stream stream) const = 0;
  /// Whether it heeds Tensors::residual. For any other plan, the engine copies that into the
  /// output.
  virtual bool reads_residual() const { return false; }

  /// A forward or backward-data plan that starts by packing or transforming all of w can do that
  /// ahead. This is the size of the result, and 0 for a plan that reads w as it is.
  virtual std::size_t prepared_bytes() const { return 0; }
  /// `prepared` is aligned like the workspace.
  virtual void prepare(const void* /*w*/, void* /*prepared*/, void* /*workspace*/,
                       Stream /*stream*/) const {}
  /// The rest of run(), with what prepare() wrote in the place of w.
  virtual void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const {
    run(tensors, workspace, stream);
  }

  /// Called on a pick, so that it can store whatever was slow to make and serves it alone.
  virtual void on_picked() const {}
};

/// What beta multiplies.
inline const void* old_output_of(const Tensors& tensors) {
  return tensors.residual != nullptr ? tensors.residual : tensors.out;
}

using ExecutablePtr = std::shared_ptr<const Executable>;

/// One way for an algorithm to run a problem.
struct Config {
  /// Free of parentheses. It means the same config at every batch and image size.
  std::string name = {};
  /// Whatever the algorithm needs to plan it.
  std::vector<std::int64_t> parameters = {};
  /// Without its parts. It orders the race, and decides when nothing is timed.
  double likely_seconds = 0;
  /// An optimistic guess that spares the planner hopeless runs.
  double least_seconds = 0;
  bool deterministic = true;
  bool half_accumulation = false;
  /// What planning it is likely to cost, if that serves this one problem only.
  double compile_seconds = 0;
  /// Smaller problems that this config runs. The planner solves them first.
  std::vector<Problem> parts = {};
  /// It has compilations(), and a model close enough to rule it out without them.
  bool has_kernels = false;
  /// It adds passes to a part that would compile much the same kernels as the problem itself. Where
  /// one of those is well ahead of it, it is not worth compiling for.
  bool is_detour = false;
  /// About how often each part runs.
  double part_runs = 1;
};

/// Makes one kernel, which the device then keeps.
struct Compilation {
  /// Tells kernels apart.
  std::string kernel;
  std::function<void()> run;
};

/// Configs, the most promising first, or the reason that there are none.
struct Offer {
  std::vector<Config> configs;
  std::string refusal = {};
};

inline Offer refuse(std::string reason) { return {{}, std::move(reason)}; }

inline std::optional<Config> take_config(Offer offer, std::string_view name) {
  for (Config& config : offer.configs) {
    if (config.name == name) return std::move(config);
  }
  return std::nullopt;
}

/// Bound to one device, and otherwise without state: any thread may call it.
class Algorithm {
 public:
  virtual ~Algorithm() = default;
  virtual std::string_view name() const = 0;
  /// Stored times and verdicts hold for this version alone. See source_version().
  virtual std::string version() const = 0;
  /// A vendor's kernels may be wrong, so they run only after the planner's check. The conformance
  /// tests cover what any other algorithm offers.
  virtual bool is_vendors() const { return false; }
  Offer offer(const Problem& problem) const;
  /// The config of that name, if it is right for the problem. Names come from pins and from the
  /// store, so they may be anything.
  std::optional<Config> find_config(const Problem& problem, std::string_view name) const;
  /// Whether a pin on it lets rewrites race even though it takes the problem as it is.
  virtual bool gains_from_rewrites(const Problem& /*problem*/) const { return false; }
  /// What plan() would compile, one after the other. The planner runs these side by side first.
  virtual std::vector<Compilation> compilations(const Problem& /*problem*/,
                                                const Config& /*config*/) const {
    return {};
  }
  /// `parts` holds a plan for each of config.parts. Throws Error if the config turns out not to
  /// run.
  virtual ExecutablePtr plan(const Problem& problem, const Config& config,
                             const std::vector<ExecutablePtr>& parts) const = 0;

 private:
  /// The two that follow are asked about no block that has other parts.
  virtual BlockParts fusions() const { return {}; }
  virtual Offer make_offer(const Problem& problem) const = 0;
  /// Override it to go past the offer, or to be quicker.
  virtual std::optional<Config> make_config(const Problem& problem, std::string_view name) const {
    return take_config(make_offer(problem), name);
  }
  std::string_view refusal_to_fuse(const Problem& problem) const;
};

/// What the plain sums of `simple` take.
inline constexpr BlockParts directly_summed_parts{.input_activation = true,
                                                  .padding_mode = true,
                                                  .gather = true,
                                                  .input_affine = true,
                                                  .scale = true,
                                                  .addend = true,
                                                  .mixed_types = true};

using Registry = std::vector<std::unique_ptr<const Algorithm>>;

/// Whether there is nothing to multiply, which leaves at most the epilogue to run.
inline bool is_empty(const Problem& problem) { return problem.flops() == 0; }

/// Why an algorithm that only convolves has nothing to do, if that is so.
inline std::optional<std::string> refusal_to_convolve(const Problem& problem) {
  if (problem.pass() == Pass::backward_bias) return "the pass is no convolution";
  if (is_empty(problem)) return "the problem is empty";
  return std::nullopt;
}

}  // namespace faltung
