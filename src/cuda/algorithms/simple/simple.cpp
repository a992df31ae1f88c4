// Accepts every problem with one output and no norm, and needs no workspace, so that there is
// always an answer.
#include <fmt/core.h>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/device/arguments.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// Most of its instructions work out addresses.
constexpr double share_of_peak = 0.02;

bool writes_image(Pass pass) { return pass == Pass::forward || pass == Pass::backward_data; }

KernelSpec kernel_for(const Problem& problem) {
  const std::string_view type = device_type(problem.dtype());
  const auto prologue = static_cast<int>(problem.options().prologue.activation);
  const bool is_gathered = block_parts(problem).reshapes_image();
  return {"algorithms/simple/simple.cuh",
          writes_image(problem.pass())
              ? fmt::format("simple_image<{}, {}, {}, {}>", type,
                            problem.pass() == Pass::backward_data, prologue, is_gathered)
              : fmt::format("simple_filter<{}, {}, {}, {}>", type,
                            device_type(problem.output().dtype), prologue, is_gathered),
          "SimpleArguments", simple_threads};
}

class SimplePlan final : public Executable {
 public:
  SimplePlan(Gpu& gpu, const Problem& problem)
      : pass_(problem.pass()),
        arguments_{block_sources_of(problem),
                   nullptr,
                   nullptr,
                   nullptr,
                   geometry_of(problem),
                   output_walk_of(problem),
                   epilogue_of(problem),
                   problem.options().prologue.slope},
        blocks_(std::min<std::int64_t>(
            ceil_div<Index>(arguments_.walk.count, writes_image(pass_) ? simple_threads : 1),
            Gpu::most_blocks)),
        kernel_(gpu.load(kernel_for(problem))) {}

  void run(const Tensors& tensors, void* /*workspace*/, Stream stream) const override {
    SimpleArguments arguments = arguments_;
    if (pass_ != Pass::backward_bias) arguments.sources = arguments.sources.at(tensors);
    arguments.second = writes_image(pass_) ? tensors.w : tensors.dy;
    arguments.bias = tensors.bias;
    arguments.out = tensors.out;
    kernel_(blocks_, &arguments, stream);
  }

 private:
  Pass pass_;
  SimpleArguments arguments_;
  std::int64_t blocks_;
  Kernel kernel_;
};

class Simple final : public Algorithm {
 public:
  explicit Simple(Gpu& gpu) : gpu_(gpu) {}

  std::string_view name() const override { return "simple"; }
  std::string version() const override { return version_with({"cuda/algorithms/simple/"}); }
  BlockParts fusions() const override { return directly_summed_parts; }

  Offer make_offer(const Problem& problem) const override {
    // A gradient of the filter takes one block for each element, which may leave most of a GPU
    // idle.
    const std::int64_t blocks =
        writes_image(problem.pass()) ? Gpu::most_blocks : problem.output().element_count();
    const auto busy =
        static_cast<double>(std::clamp<std::int64_t>(blocks, 1, gpu_.limits().multiprocessors));
    const GpuLimits limits = gpu_.limits();
    const double flops =
        std::min(share_of_peak * limits.rates.plain_flops, limits.rates.double_flops);
    const double least = problem.flops() / flops * limits.multiprocessors / busy;
    const double moving = operand_bytes(problem) / limits.rates.bytes;
    return {{{.likely_seconds = launch_seconds + 4 * least + 16 * moving, .least_seconds = least}}};
  }

  ExecutablePtr plan(const Problem& problem, const Config& /*config*/,
                     const std::vector<ExecutablePtr>& /*parts*/) const override {
    return std::make_shared<SimplePlan>(gpu_, problem);
  }

 private:
  Gpu& gpu_;
};

}  // namespace

std::unique_ptr<const Algorithm> make_simple(Gpu& gpu) { return std::make_unique<Simple>(gpu); }

}  // namespace faltung::cuda
