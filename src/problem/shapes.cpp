#include "problem/shapes.hpp"

#include <algorithm>
#include <limits>

#include "problem/checked.hpp"
#include "problem/validation.hpp"

namespace faltung {
namespace {

constexpr std::int64_t least_padding = -std::numeric_limits<std::int32_t>::max();

std::int64_t filter_span(const Dims& w, const Options& options, int axis) {
  return checked_add(checked_mul(w[axis + 2] - 1, options.dilation[axis]), 1);
}

}  // namespace

void resolve_geometry(const Dims& x, const Dims& w, Options& options) {
  const int axes = x.size() - 2;
  spell_out("stride", options.stride, axes, 1);
  spell_out("dilation", options.dilation, axes, 1);
  Padding& padding = options.padding;
  if (padding.rule != Padding::Rule::given) {
    const Padding::Rule rule = padding.rule;
    padding = Padding(Dims());
    for (int axis = 0; axis < axes; ++axis) {
      const std::int64_t span = filter_span(w, options, axis);
      const std::int64_t past_last_start = (x[axis + 2] - 1) % options.stride[axis] + 1;
      const std::int64_t total = std::max<std::int64_t>(span - past_last_start, 0);
      if (rule == Padding::Rule::same) {
        padding.before.push_back(total / 2);
        padding.after.push_back(total - total / 2);
      } else {
        padding.before.push_back(span - 1);
        padding.after.push_back(rule == Padding::Rule::full ? span - 1 : 0);
      }
    }
  }
  spell_out("padding", padding.before, axes, least_padding);
  spell_out("padding", padding.after, axes, least_padding);
}

Dims output_shape(const Dims& x, const Dims& w, const Options& resolved) {
  Dims shape{x[0], w[0]};
  for (int axis = 0; axis < x.size() - 2; ++axis) {
    const std::int64_t span = filter_span(w, resolved, axis);
    const std::int64_t padded =
        x[axis + 2] + resolved.padding.before[axis] + resolved.padding.after[axis];
    if (padded < span) {
      reject(
          "x ({}) has {} positions with padding on spatial axis {}, expected at least the {} "
          "that w ({}) spans",
          to_string(x), padded, axis, span, to_string(w));
    }
    shape.push_back((padded - span) / resolved.stride[axis] + 1);
  }
  return shape;
}

std::pair<Dims, Options> transposed_geometry(const Dims& input, const Dims& w,
                                             const Options& options, const Dims& output_padding) {
  const int axes = input.size() - 2;
  Dims extra = output_padding;
  spell_out("output_padding", extra, axes, 0);
  Options resolved = options;
  resolve_geometry(input, w, resolved);
  const bool by_rule =
      options.padding.rule == Padding::Rule::same || options.padding.rule == Padding::Rule::causal;
  Dims shape{input[0], checked_mul(w[1], options.groups)};
  for (int axis = 0; axis < axes; ++axis) {
    const std::int64_t stride = resolved.stride[axis];
    const std::int64_t limit = by_rule ? 1 : std::max(stride, resolved.dilation[axis]);
    if (extra[axis] >= limit) {
      reject("output_padding is {}, expected {}", to_string(output_padding),
             by_rule ? "0 with same or causal padding"
                     : "values below the stride or the dilation of their axis");
    }
    const std::int64_t padding = resolved.padding.before[axis] + resolved.padding.after[axis];
    const std::int64_t size =
        by_rule ? checked_mul(input[axis + 2], stride)
                : checked_add(checked_add(checked_mul(input[axis + 2] - 1, stride),
                                          filter_span(w, resolved, axis)),
                              extra[axis] - padding);
    if (size < 1) {
      reject("padding leaves y {} positions on spatial axis {}, expected at least 1", size, axis);
    }
    shape.push_back(size);
    // A whole stride of extra output would otherwise call for one more input position.
    if (extra[axis] >= stride) resolved.padding.after[axis] -= extra[axis];
  }
  if (by_rule) resolved.padding = options.padding;
  return {shape, resolved};
}

}  // namespace faltung
