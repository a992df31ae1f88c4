#include <fmt/format.h>

#include <algorithm>
#include <ostream>
#include <vector>

#include "faltung/problem.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"

namespace faltung {
namespace {

// "2" when all axes agree, otherwise "2x1".
std::string join_axes(const std::vector<std::string>& axes) {
  const bool all_equal = std::ranges::count(axes, axes.front()) == std::ssize(axes);
  return all_equal ? axes.front() : fmt::format("{}", fmt::join(axes, "x"));
}

std::string padding_text(const Dims& before, const Dims& after) {
  std::vector<std::string> axes;
  axes.reserve(before.size());
  for (int axis = 0; axis < before.size(); ++axis) {
    axes.push_back(before[axis] == after[axis] ? fmt::format("{}", before[axis])
                                               : fmt::format("{}:{}", before[axis], after[axis]));
  }
  return join_axes(axes);
}

std::string per_axis_text(const Dims& values) { return padding_text(values, values); }

// The layout that spares the most explicit strides; nchw in a tie.
Layout image_layout(const Problem& problem) {
  const auto matches = [&](Layout layout) {
    int count = 0;
    for (const Operand operand : {Operand::x, Operand::w, Operand::y}) {
      const TensorDesc* desc = find_operand(problem, operand);
      if (desc != nullptr && is_packed(*desc, layout)) count += operand == Operand::w ? 1 : 2;
    }
    return count;
  };
  return matches(Layout::nhwc) > matches(Layout::nchw) ? Layout::nhwc : Layout::nchw;
}

Layout filter_layout(const TensorDesc& w, Layout usual) {
  for (const Layout layout : {usual, Layout::oihw, Layout::ohwi, Layout::hwio}) {
    if (is_packed(w, layout)) return layout;
  }
  return usual;
}

// Strides that address nothing print as 0, so that equal problems print alike.
Dims effective_strides(const TensorDesc& desc) {
  Dims strides;
  for (int axis = 0; axis < desc.shape.size(); ++axis) {
    strides.push_back(effective_stride(desc, axis));
  }
  return strides;
}

// Calls `add(key, value, default)`.
void add_block_fields(const Problem& problem, const auto& add) {
  const Options& options = problem.options();
  const auto add_real = [&](std::string_view key, double value, double fallback) {
    add(key, fmt::format("{}", value + 0.0), fmt::format("{}", fallback));
  };
  add("join", join_axis_names[int(options.prologue.join)], "channels");
  add("upsample", per_axis_text(options.prologue.upsample), "1");
  add("pad_mode", padding_mode_names[int(options.prologue.padding_mode)], "zeros");
  add("norm", norm_names[int(options.norm.kind)], "none");
  add_real("epsilon", options.norm.epsilon, default_epsilon);
  add_real("norm_factor", options.norm.factor, 1);
  add_real("gamma", options.gamma, 1);
  for (const auto& [operand, role, desc] : problem.operands()) {
    const bool is_per_sample = desc.shape.size() == 2;
    if (operand == Operand::x2) {
      add("x2", to_string(desc.shape), "");
    } else if (operand == Operand::mean) {
      add("statistics", is_per_sample ? std::to_string(desc.shape[1]) : "channel", "");
    } else if (operand == Operand::sum) {
      add("sums", is_per_sample ? "sample" : "channel", "");
    } else if (role == Role::prologue_input ||
               (role == Role::epilogue_input && is_always_f32(operand))) {
      add(to_string(operand), is_per_sample ? "sample" : "channel", "");
    } else if (role == Role::epilogue_input && operand != Operand::bias) {
      add(to_string(operand), "1", "");
    }
  }
}

}  // namespace

std::string to_string(const Problem& problem) {
  std::string text(to_string(problem.pass()));
  const auto add = [&](std::string_view key, std::string_view value, std::string_view fallback) {
    if (value != fallback) text += fmt::format(" {}={}", key, value);
  };
  const auto add_flag = [&](std::string_view key, bool value, bool fallback = false) {
    add(key, value ? "1" : "0", fallback ? "1" : "0");
  };
  const Options& options = problem.options();
  const bool sums_bias = problem.pass() == Pass::backward_bias;
  const Layout layout = image_layout(problem);
  const Layout usual_filter = layout == Layout::nhwc ? Layout::ohwi : Layout::oihw;
  const Layout filter = sums_bias ? usual_filter : filter_layout(problem.w(), usual_filter);

  if (sums_bias) {
    add("y", to_string(problem.y().shape), "");
  } else {
    add("x", to_string(problem.x().shape), "");
    add("w", to_string(problem.w().shape), "");
  }
  add("stride", per_axis_text(options.stride), "1");
  add("pad", padding_text(options.padding.before, options.padding.after), "0");
  add("dilation", per_axis_text(options.dilation), "1");
  add("groups", std::to_string(options.groups), "1");
  add_flag("flip", options.flip);
  add("dtype", to_string(problem.dtype()), "f32");
  add("layout", to_string(layout), "nchw");
  add("filter", to_string(filter), to_string(usual_filter));
  add_flag("bias", !sums_bias && problem.bias());
  add("alpha", fmt::format("{}", options.alpha + 0.0), "1");
  add("beta", fmt::format("{}", options.beta + 0.0), "0");
  add("activation", to_string(options.activation), "none");
  const std::string usual_slope = fmt::format("{}", default_slope);
  add("slope", fmt::format("{}", options.slope + 0.0), usual_slope);
  add("input_activation", to_string(options.prologue.activation), "none");
  add("input_slope", fmt::format("{}", options.prologue.slope + 0.0), usual_slope);
  add_block_fields(problem, add);
  add_flag("allow_tf32", options.math.allow_tf32);
  add_flag("allow_half_accumulation", options.math.allow_half_accumulation);
  add_flag("deterministic", options.math.deterministic);
  add_flag("allow_transforms", options.math.allow_transforms, true);
  for (const auto& [operand, role, desc] : problem.operands()) {
    const std::string name(to_string(operand));
    if (!is_always_f32(operand))
      add(name + "_dtype", to_string(desc.dtype), to_string(problem.dtype()));
    if (!is_packed(desc, operand == Operand::w ? filter : layout)) {
      add(name + "_strides", to_string(effective_strides(desc)), "");
    }
    add(name + "_align", std::to_string(desc.alignment), "16");
  }
  return text;
}

std::ostream& operator<<(std::ostream& stream, const Problem& problem) {
  return stream << to_string(problem);
}

}  // namespace faltung
