// The bias gradient in a pass of its own, beside any algorithm for the filter's.
#include <algorithm>

#include "algorithm/rewrites/rewrites.hpp"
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
    Tensors without_bias = tensors;
    without_bias.db = nullptr;
    filter_->run(without_bias, workspace, stream);
    bias_->run({.dy = tensors.dy, .out = tensors.db}, workspace, stream);
  }

 private:
  ExecutablePtr filter_;
  ExecutablePtr bias_;
};

class SplitBias final : public Algorithm {
 public:
  std::string_view name() const override { return "split_bias"; }
  std::string version() const override { return source_version({"algorithm/rewrites/split_bias"}); }
  BlockParts fusions() const override {
    return {.input_activation = true,
            .padding_mode = true,
            .gather = true,
            .input_affine = true,
            .bias_gradient = true,
            .mixed_types = true};
  }

  Offer make_offer(const Problem& problem) const override {
    if (!block_parts(problem).bias_gradient)
      return refuse("there is no bias gradient beside the output");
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

}  // namespace

std::unique_ptr<const Algorithm> make_split_bias() { return std::make_unique<SplitBias>(); }

}  // namespace faltung
