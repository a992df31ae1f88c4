// The split forms of a block: its prologue or its side output in a pass of its own, beside any
// algorithm for the rest. So every block runs on every device, and the fused forms have a rival.
#include <algorithm>

#include "algorithm/rewrites/rewrites.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"
#include "runtime/backend.hpp"
#include "runtime/source_version.hpp"

namespace faltung {
namespace {

class BiasApart final : public Executable {
 public:
  BiasApart(ExecutablePtr filter, ExecutablePtr bias)
      : filter_(std::move(filter)), bias_(std::move(bias)) {}

  std::size_t workspace_bytes() const override {
    return std::max(filter_->workspace_bytes(), bias_->workspace_bytes());
  }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    filter_->run({.x = tensors.x, .dy = tensors.dy, .out = tensors.out}, workspace, stream);
    bias_->run({.dy = tensors.dy, .out = tensors.db}, workspace, stream);
  }

 private:
  ExecutablePtr filter_;
  ExecutablePtr bias_;
};

class SplitBias final : public Algorithm {
 public:
  std::string_view name() const override { return "split_bias"; }
  std::string version() const override { return source_version({"algorithm/rewrites/split"}); }
  Fusions fusions() const override {
    return {.prologue = true, .side_outputs = true, .mixed_types = true};
  }

  Offer make_offer(const Problem& problem) const override {
    if (!has_side_outputs(problem)) return refuse("there is no bias gradient beside the output");
    Config config;
    for (const OperandEntry& entry : problem.operands()) {
      if (entry.is_written()) config.parts.push_back(problem_for(problem, entry));
    }
    return {{std::move(config)}};
  }

  ExecutablePtr plan(const Problem& /*problem*/, const Config& /*config*/,
                     const std::vector<ExecutablePtr>& parts) const override {
    return std::make_shared<BiasApart>(parts.at(0), parts.at(1));
  }
};

class PrologueApart final : public Executable {
 public:
  PrologueApart(const Problem& part, ExecutablePtr rest, Copy prologue)
      : slot_(input_slot(image_of(part.pass()))),
        rest_(std::move(rest)),
        prologue_(std::move(prologue)),
        offset_(round_up(rest_->workspace_bytes(), Backend::allocation_alignment)) {
    const TensorDesc& image = *find_operand(part, image_of(part.pass()));
    bytes_ = checked_add(Index(offset_),
                         checked_mul(image.element_count(), Index(size_of(image.dtype))));
  }

  std::size_t workspace_bytes() const override { return bytes_; }
  std::size_t prepared_bytes() const override { return rest_->prepared_bytes(); }
  bool reads_residual() const override { return rest_->reads_residual(); }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    rest_->run(after_prologue(tensors, workspace, stream), workspace, stream);
  }

  void prepare(const void* w, void* prepared, void* workspace, Stream stream) const override {
    rest_->prepare(w, prepared, workspace, stream);
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override {
    rest_->run_prepared(after_prologue(tensors, workspace, stream), workspace, stream);
  }

 private:
  Tensors after_prologue(Tensors tensors, void* workspace, Stream stream) const {
    std::byte* const image = static_cast<std::byte*>(workspace) + offset_;
    prologue_(tensors.*slot_, image, nullptr, stream);
    tensors.*slot_ = image;
    return tensors;
  }

  const void* Tensors::* slot_;
  ExecutablePtr rest_;
  Copy prologue_;
  std::size_t offset_;
  std::size_t bytes_ = 0;
};

class SplitPrologue final : public Algorithm {
 public:
  SplitPrologue(ProloguePlanner plan_prologue, double bytes_per_second, std::string version)
      : plan_prologue_(std::move(plan_prologue)),
        bytes_per_second_(bytes_per_second),
        version_(std::move(version)) {}

  std::string_view name() const override { return "split_prologue"; }
  std::string version() const override { return version_; }
  Fusions fusions() const override {
    return {.prologue = true, .side_outputs = true, .mixed_types = true};
  }

  Offer make_offer(const Problem& problem) const override {
    if (!has_prologue(problem)) return refuse("there is no prologue");
    if (const auto reason = refusal_to_convolve(problem)) return refuse(*reason);
    const TensorDesc image = packed_like(*find_operand(problem, image_of(problem.pass())));
    Operands operands = operands_of(problem);
    set_operand(operands, image_of(problem.pass()), image);
    Options options = problem.options();
    options.prologue = {};
    const double bytes = double(image.element_count()) * double(size_of(image.dtype));
    return {{Config{.likely_seconds = bytes / bytes_per_second_,
                    .parts = {{problem.pass(), operands, options}},
                    .is_detour = true}}};
  }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& parts) const override {
    const Problem& part = config.parts.front();
    const Operand image = image_of(problem.pass());
    return std::make_shared<PrologueApart>(
        part, parts.front(),
        plan_prologue_(*find_operand(problem, image), *find_operand(part, image),
                       problem.options().prologue));
  }

 private:
  ProloguePlanner plan_prologue_;
  double bytes_per_second_;
  std::string version_;
};

}  // namespace

std::unique_ptr<const Algorithm> make_split_bias() { return std::make_unique<SplitBias>(); }

std::unique_ptr<const Algorithm> make_split_prologue(ProloguePlanner plan_prologue,
                                                     double copied_bytes_per_second,
                                                     std::string version) {
  return std::make_unique<SplitPrologue>(std::move(plan_prologue), copied_bytes_per_second,
                                         std::move(version));
}

}  // namespace faltung
