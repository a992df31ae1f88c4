#include "problem/geometry.hpp"

#include "problem/block.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung {

Strides strides_of(const TensorDesc& desc) {
  Strides strides{effective_stride(desc, 0), effective_stride(desc, 1)};
  for (int axis = 2; axis < desc.shape.size(); ++axis) {
    strides.space[axis + 3 - desc.shape.size()] = effective_stride(desc, axis);
  }
  return strides;
}

Gathering gathering_of(const TensorDesc& x, const TensorDesc* x2, const Prologue& prologue) {
  const int lift = Dims::capacity - x.shape.size();
  Gathering gathering;
  gathering.padding_mode = prologue.padding_mode;
  for (int axis = lift; axis < 3; ++axis)
    gathering.upsample[axis] =
        int(prologue.upsample[prologue.upsample.size() == 1 ? 0 : axis - lift]);
  if (x2 == nullptr) return gathering;
  const bool joins_channels = prologue.join == JoinAxis::channels;
  gathering.join_axis = joins_channels ? channel_join : lift;
  gathering.first_size = x.shape[joins_channels ? 1 : 2];
  gathering.second = strides_of(*x2);
  return gathering;
}

Gathering gathering_of(const Problem& problem) {
  if (problem.pass() == Pass::backward_bias) return {};
  return gathering_of(problem.x(), find_operand(problem, Operand::x2), problem.options().prologue);
}

Geometry geometry_of(const Problem& problem) {
  const Options& options = problem.options();
  const Dims& y = problem.y().shape;
  const int rank = y.size();
  Geometry geometry;
  geometry.batch = y[0];
  geometry.groups = options.groups;
  geometry.out_channels = y[1] / options.groups;
  geometry.y = strides_of(problem.y());
  if (const auto& bias = problem.bias()) geometry.bias_stride = effective_stride(*bias, 0);
  for (int axis = 2; axis < rank; ++axis) geometry.axes[axis + 3 - rank].out = y[axis];
  if (problem.pass() == Pass::backward_bias) return geometry;

  geometry.in_channels = problem.w().shape[1];
  geometry.x = strides_of(problem.x());
  geometry.w = strides_of(problem.w());
  const Dims image = problem.image_shape();
  for (int axis = 2; axis < rank; ++axis) {
    const int lifted = axis + 3 - rank;
    geometry.axes[lifted] = {.in = image[axis],
                             .out = y[axis],
                             .taps = problem.w().shape[axis],
                             .stride = options.stride[axis - 2],
                             .dilation = options.dilation[axis - 2],
                             .pad = options.padding.before[axis - 2]};
    if (options.flip) {
      geometry.w_origin += (geometry.axes[lifted].taps - 1) * geometry.w.space[lifted];
      geometry.w.space[lifted] *= -1;
    }
  }
  return geometry;
}

Epilogue epilogue_of(const Problem& problem) {
  const Options& options = problem.options();
  return {options.alpha, options.beta, options.activation, options.slope};
}

}  // namespace faltung
