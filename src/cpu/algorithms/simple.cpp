// Accepts every problem with one output and needs no workspace, so that there is always an answer.
#include <functional>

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
        walk_(output_walk_of(problem)),
        parallel_(problem.flops() > least_parallel_flops) {}

  void run(const Tensors& tensors, void* /*workspace*/, Stream /*stream*/) const override {
    const auto* bias = static_cast<const Element*>(tensors.bias);
    const auto compute = [&](Index number) {
      const Position at = position_of(number, walk_.channels, walk_.space, walk_.channels_last);
      Out& out = static_cast<Out*>(tensors.out)[walk_.origin + offset_of(at, walk_.strides)];
      double value = epilogue_.alpha * sum(tensors, at);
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
  double sum(const Tensors& tensors, const Position& at) const {
    if (prologue_.activation == Activation::none) return sum(tensors, at, std::identity());
    return sum(tensors, at, [&](Element value) {
      return narrow_to<Element>(activate(prologue_, static_cast<double>(value)));
    });
  }

  double sum(const Tensors& tensors, const Position& at, const auto& prologue) const {
    const auto* x = static_cast<const Element*>(tensors.x);
    const auto* w = static_cast<const Element*>(tensors.w);
    const auto* dy = static_cast<const Element*>(tensors.dy);
    if (pass_ == Pass::forward) return image_sum<false>(geometry_, x, w, at, prologue);
    if (pass_ == Pass::backward_data) return image_sum<true>(geometry_, dy, w, at, prologue);
    return filter_sum(geometry_, pass_ == Pass::backward_filter ? x : nullptr, dy, at, prologue);
  }

  Pass pass_;
  Geometry geometry_;
  Epilogue prologue_;
  Epilogue epilogue_;
  OutputWalk walk_;
  bool parallel_;
};

class Simple final : public Algorithm {
 public:
  std::string_view name() const override { return "simple"; }
  std::string version() const override { return version_with({"cpu/algorithms/simple"}); }
  Fusions fusions() const override { return {.prologue = true, .mixed_types = true}; }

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
