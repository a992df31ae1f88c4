// Accepts every problem with one output and no norm, and needs no workspace, so that there is
// always an answer.
#include "algorithm/direct_sums.hpp"
#include "cpu/algorithms/algorithms.hpp"
#include "cpu/kernels/activation.hpp"
#include "problem/element.hpp"
#include "runtime/threads.hpp"

namespace faltung::cpu {
namespace {

constexpr double flops_per_thread = 2e9;
// Below this, waking other threads takes longer than the work.
constexpr double least_parallel_flops = 2e4;

template <class Element, class Out>
class SimplePlan final : public Executable {
 public:
  explicit SimplePlan(const Problem& problem)
      : pass_(problem.pass()),
        geometry_(geometry_of(problem)),
        prologue_{.activation = problem.options().prologue.activation,
                  .slope = problem.options().prologue.slope},
        epilogue_(epilogue_of(problem)),
        sources_(block_sources_of(problem)),
        is_gathered_(block_parts(problem).reshapes_image()),
        walk_(output_walk_of(problem)),
        parallel_(problem.flops() > least_parallel_flops) {}

  void run(const Tensors& tensors, void* /*workspace*/, Stream /*stream*/) const override {
    const auto* bias = static_cast<const Element*>(tensors.bias);
    const BlockSources sources = sources_.at(tensors);
    const auto compute = [&](Index number) {
      const Position at = position_of(number, walk_.channels, walk_.space, walk_.channels_last);
      Out& out = static_cast<Out*>(tensors.out)[walk_.origin + offset_of(at, walk_.strides)];
      double value = sources.epilogue.applied_to<Element>(
          epilogue_.alpha * sum(tensors, sources.image, at), at);
      if (epilogue_.beta != 0) value += epilogue_.beta * out;
      if (bias != nullptr) value += bias[at.channel * geometry_.bias_stride];
      out = narrow_to<Out>(activate(epilogue_, value));
    };
    // With an `if` clause, OpenMP would still allocate a team.
    if (parallel_) {
#pragma omp parallel for schedule(static) num_threads(team_size())
      for (Index number = 0; number < walk_.count; ++number) compute(number);
    } else {
      for (Index number = 0; number < walk_.count; ++number) compute(number);
    }
  }

 private:
  double sum(const Tensors& tensors, const ImageSources& sources, const Position& at) const {
    const auto activated = [&](double value) -> double {
      return narrow_to<Element>(activate(prologue_, value));
    };
    const auto plain = [&]<class Map>(const Map& map) {
      const auto* data = static_cast<const Element*>(sources.first);
      return sum_over(PlainImage<Element, Map>{data, sources.strides, map}, tensors, at);
    };
    if (is_gathered_)
      return sum_over(GatheredImage<Element, decltype(activated)>{sources, activated}, tensors, at);
    if (prologue_.activation != Activation::none) return plain(activated);
    return plain([](double value) { return value; });
  }

  double sum_over(const auto& image, const Tensors& tensors, const Position& at) const {
    const auto* w = static_cast<const Element*>(tensors.w);
    if (pass_ == Pass::forward) return image_sum<false>(geometry_, image, w, at);
    if (pass_ == Pass::backward_data) return image_sum<true>(geometry_, image, w, at);
    return filter_sum(geometry_, pass_ == Pass::backward_filter ? &image : nullptr,
                      static_cast<const Element*>(tensors.dy), at);
  }

  Pass pass_;
  Geometry geometry_;
  Epilogue prologue_;
  Epilogue epilogue_;
  BlockSources sources_;
  bool is_gathered_;
  OutputWalk walk_;
  bool parallel_;
};

class Simple final : public Algorithm {
 public:
  std::string_view name() const override { return "simple"; }
  std::string version() const override { return version_with({"cpu/algorithms/simple"}); }
  BlockParts fusions() const override { return directly_summed_parts; }

  Offer make_offer(const Problem& problem) const override {
    const double least = problem.flops() / flops_per_thread / team_size();
    return {{{.likely_seconds = 4 * least, .least_seconds = least}}};
  }

  ExecutablePtr plan(const Problem& problem, const Config& /*config*/,
                     const std::vector<ExecutablePtr>& /*parts*/) const override {
    return visit_elements(problem.dtype(), problem.output().dtype,
                          [&]<class Element, class Out>(Element, Out) -> ExecutablePtr {
                            return std::make_shared<SimplePlan<Element, Out>>(problem);
                          });
  }
};

}  // namespace

std::unique_ptr<const Algorithm> make_simple() { return std::make_unique<Simple>(); }

}  // namespace faltung::cpu
