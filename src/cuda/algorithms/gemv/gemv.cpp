// The host side of gemv.cuh. Such layers, as in squeeze-excite, take little more than a launch, and
// a tiled product spends several times that on its pipeline.
#include <fmt/core.h>

#include <bit>
#include <numeric>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/algorithms/gemv/arguments.hpp"
#include "cuda/tiling/correlation.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// A lane's chain of sums would else be too long for the bound of f32.
constexpr Index most_gemv_inputs = Index{256} * warp_size;
constexpr Index most_gemv_outputs = Index{1} << 25;
// Each output reads both its rows, mostly from a cache.
constexpr double cache_over_memory_rate = 2;

int gemv_run_of(const Problem& problem, const Geometry& g) {
  if (g.x.channel != 1 || g.w.channel != 1) return 1;
  const int bytes =
      std::min({problem.x().alignment, problem.w().alignment, TensorDesc::full_alignment});
  const Index sample_stride = g.batch > 1 ? g.x.outer : 0;
  return run_dividing(std::gcd(g.in_channels, std::gcd(sample_stride, g.w.outer)),
                      bytes / int(size_of(problem.dtype())));
}

KernelSpec gemv_kernel_for(const Problem& problem) {
  const int run = gemv_run_of(problem, geometry_of(problem));
  return {"algorithms/gemv/gemv.cuh",
          fmt::format("gemv<{}, {}>", device_type(problem.dtype()), run),
          "GemvArguments",
          gemv_threads,
          8,
          0,
          true};
}

class GemvPlan final : public Executable {
 public:
  GemvPlan(Gpu& gpu, const Problem& problem) : kernel_(gpu.load(gemv_kernel_for(problem))) {
    const Geometry g = geometry_of(problem);
    const Index loads = ceil_div<Index>(g.in_channels, Index{gemv_loads} * gemv_run_of(problem, g));
    const unsigned lanes = std::bit_ceil(unsigned(std::min<Index>(loads, warp_size)));
    arguments_ = {{nullptr, g.x.outer, g.x.channel},
                  {nullptr, g.w.outer, g.w.channel},
                  {nullptr, g.y.outer, g.y.channel},
                  {nullptr, 0, g.bias_stride},
                  int(g.in_channels),
                  divisor_of(g.out_channels),
                  unsigned(g.batch * g.out_channels),
                  std::countr_zero(lanes),
                  epilogue_of(problem)};
    blocks_ = ceil_div<Index>(Index{arguments_.count} * lanes, gemv_threads);
  }

  void run(const Tensors& tensors, void* /*workspace*/, Stream stream) const override {
    GemvArguments arguments = arguments_;
    arguments.x.data = tensors.x;
    arguments.w.data = tensors.w;
    arguments.y.data = tensors.out;
    arguments.bias.data = tensors.bias;
    kernel_(blocks_, &arguments, stream);
  }

 private:
  Kernel kernel_;
  GemvArguments arguments_{};
  Index blocks_ = 0;
};

class Gemv final : public Algorithm {
 public:
  explicit Gemv(Gpu& gpu) : gpu_(gpu) {}

  std::string_view name() const override { return "gemv"; }
  std::string version() const override { return version_with({"cuda/algorithms/gemv/"}); }

  Offer make_offer(const Problem& problem) const override {
    if (problem.pass() != Pass::forward) return refuse("it has only the forward pass");
    if (const auto reason = refusal_to_convolve(problem)) return refuse(*reason);
    const Geometry g = geometry_of(problem);
    const auto is_one_pixel = [](const SpatialAxis& axis) {
      return axis.in == 1 && axis.out == 1 && axis.taps == 1 && axis.pad == 0;
    };
    if (g.groups > 1 || !std::ranges::all_of(g.axes, is_one_pixel))
      return refuse("it takes one group, one pixel and one tap");
    const Index outputs = problem.y().element_count();
    if (g.in_channels > most_gemv_inputs || outputs > most_gemv_outputs)
      return refuse("it takes up to 8,192 input channels and 2^25 outputs");
    const Rates rates = gpu_.limits().rates;
    const double cached = problem.flops() * double(size_of(problem.dtype())) / rates.bytes;
    const double least = floor_seconds(problem, rates, rates.plain_flops);
    return {{{.likely_seconds = launch_seconds + least + cached / cache_over_memory_rate,
              .least_seconds = least,
              .has_kernels = true}}};
  }

  std::vector<Compilation> compilations(const Problem& problem,
                                        const Config& /*config*/) const override {
    const KernelSpec spec = gemv_kernel_for(problem);
    return {{source_of(spec), [this, spec] { gpu_.load(spec); }}};
  }

  ExecutablePtr plan(const Problem& problem, const Config& /*config*/,
                     const std::vector<ExecutablePtr>& /*parts*/) const override {
    return std::make_shared<GemvPlan>(gpu_, problem);
  }

 private:
  Gpu& gpu_;
};

}  // namespace

std::unique_ptr<const Algorithm> make_gemv(Gpu& gpu) { return std::make_unique<Gemv>(gpu); }

}  // namespace faltung::cuda
