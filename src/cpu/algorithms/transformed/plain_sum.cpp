#include "cpu/algorithms/transformed/plain_sum.hpp"

#include <cmath>
#include <limits>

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

}  // namespace

PlainSum::PlainSum(const TransformRecipe& recipe) {
  Options options = recipe.problem.options();
  options.math.allow_transforms = false;
  const Problem problem(recipe.problem.pass(), operands_of(recipe.problem), options);
  const double cache_bytes = recipe.tools.cache_bytes;
  const std::array algorithms{make_implicit_gemm(), make_direct(cache_bytes),
                              make_depthwise(cache_bytes), make_simple()};
  const Algorithm* chosen = algorithms.back().get();
  Config best;
  double least = std::numeric_limits<double>::infinity();
  for (const auto& algorithm : algorithms) {
    for (const Config& config : algorithm->offer(problem).configs) {
      // Its estimates leave out much of what gathering large filters' patches costs.
      const double seconds = config.likely_seconds * (algorithm == algorithms.front() ? 1.25 : 1);
      if (seconds >= least) continue;
      least = seconds;
      chosen = algorithm.get();
      best = config;
    }
  }
  plan = chosen->plan(problem, best, {});
  cycles = best.likely_seconds * cycles_per_second * recipe.threads;
}

bool may_hold_only_integers(const Volume& first, const Volume& second, DType dtype) {
  return visit_element(dtype, [&]<class Element>(Element) {
    return !shows_fraction<Element>(second) && !shows_fraction<Element>(first);
  });
}

}  // namespace faltung::cpu
