#include "problem/geometry.hpp"

#include "faltung/problem.hpp"
#include "problem/layout.hpp"

namespace faltung {
namespace {

Strides strides_of(const TensorDesc& desc) {
  Strides strides{effective_stride(desc, 0), effective_stride(desc, 1)};
  for (int axis = 2; axis < desc.shape.size(); ++axis) {
    strides.space[axis + 3 - desc.shape.size()] = effective_stride(desc, axis);
  }
  return strides;
}

}  // namespace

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
  for (int axis = 2; axis < rank; ++axis) {
    const int lifted = axis + 3 - rank;
    geometry.axes[lifted] = {.in = problem.x().shape[axis],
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
