#include "cpu/algorithms/transformed/fallback.hpp"

#include <cmath>
#include <functional>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/tiling/costs.hpp"
#include "problem/element.hpp"
#include "problem/operands.hpp"

namespace faltung::cpu {
namespace {

// A fraction that so many miss costs only speed.
constexpr int sampled_elements = 1024;

template <class Element>
bool shows_fraction(const Volume& tensor) {
  std::uint64_t state = 0;
  for (int sample = 0; sample < sampled_elements; ++sample) {
    Index offset = 0;
    for (int axis = 0; axis < axis_count; ++axis) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      offset += static_cast<Index>(state >> 16U) % tensor.size[axis] * tensor.stride[axis];
    }
    const double value = tensor.data.as<Element>()[offset];
    if (std::abs(value - std::trunc(value)) > 0) return true;
  }
  return false;
}

struct ModelChoice {
  double seconds = 0;
  std::function<ExecutablePtr()> make;
};

ModelChoice choose_by_model(const Problem& problem, const Registry& algorithms) {
  ModelChoice best;
  for (const auto& algorithm : algorithms) {
    for (const Config& config : algorithm->offer(problem).configs) {
      // Its estimates leave out much of what gathering large filters' patches costs.
      double seconds = config.likely_seconds * (algorithm == algorithms.front() ? 1.25 : 1);
      std::vector<ModelChoice> parts;
      for (const Problem& part : config.parts)
        seconds += config.part_runs * parts.emplace_back(choose_by_model(part, algorithms)).seconds;
      if (best.make && seconds >= best.seconds) continue;
      best = {seconds, [problem, config, parts, chosen = algorithm.get()] {
                std::vector<ExecutablePtr> plans;
                plans.reserve(parts.size());
                for (const ModelChoice& part : parts) plans.push_back(part.make());
                return chosen->plan(problem, config, plans);
              }};
    }
  }
  return best;
}

}  // namespace

Fallback::Fallback(const Problem& problem, double cache_bytes, bool may_transform) {
  Options options = problem.options();
  options.math.allow_transforms = may_transform;
  Registry algorithms;
  algorithms.push_back(make_implicit_gemm());
  algorithms.push_back(make_direct(cache_bytes));
  algorithms.push_back(make_depthwise(cache_bytes));
  algorithms.push_back(make_indirect());
  algorithms.push_back(make_fft(cache_bytes));
  algorithms.push_back(make_partition());
  algorithms.push_back(make_simple());
  const ModelChoice best =
      choose_by_model({problem.pass(), operands_of(problem), options}, algorithms);
  plan = best.make();
  cycles = best.seconds * cycles_per_second * threads_for(problem);
}

bool may_hold_only_integers(const Volume& first, const Volume& second, DType dtype) {
  return visit_element(dtype, [&]<class Element>(Element) {
    return !shows_fraction<Element>(second) && !shows_fraction<Element>(first);
  });
}

}  // namespace faltung::cpu
