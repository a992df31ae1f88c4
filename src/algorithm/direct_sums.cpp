#include "algorithm/direct_sums.hpp"

#include "algorithm/streaming.hpp"
#include "problem/block.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung {

BlockSources block_sources_of(const Problem& problem) {
  const auto coefficients = [&](Operand operand) {
    return coefficients_of(desc_of(problem, operand));
  };
  const TensorDesc* addend = find_operand(problem, Operand::addend);
  const Operand image = image_of(problem.pass());
  return {{nullptr, nullptr, strides_of(*find_operand(problem, image)), gathering_of(problem),
           coefficients(Operand::input_scale), coefficients(Operand::input_shift)},
          {coefficients(Operand::scale), nullptr,
           addend == nullptr ? Strides() : strides_of(*addend), problem.options().gamma},
          addend != nullptr,
          image == Operand::y};
}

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
