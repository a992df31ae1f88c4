#include "algorithm/direct_sums.hpp"

#include "faltung/problem.hpp"
#include "problem/layout.hpp"

namespace faltung {

OutputWalk output_walk_of(const Problem& problem) {
  const Geometry geometry = geometry_of(problem);
  const TensorDesc& output = problem.output();
  OutputWalk walk;
  walk.count = output.element_count();
  if (problem.pass() == Pass::backward_bias) {
    walk.strides.outer = geometry.bias_stride;
    return walk;
  }
  const int rank = output.shape.size();
  walk.channels = output.shape[1];
  for (int axis = 2; axis < rank; ++axis) walk.space[axis + 3 - rank] = output.shape[axis];
  walk.channels_last = nearest_layout(output) == Layout::nhwc;
  if (problem.pass() == Pass::backward_filter) {
    walk.strides = geometry.w;
    walk.origin = geometry.w_origin;
  } else {
    walk.strides = problem.pass() == Pass::forward ? geometry.y : geometry.x;
  }
  return walk;
}

}  // namespace faltung
