#include "problem/block.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "problem/validation.hpp"

namespace faltung {
namespace {

template <class Enum, class Names>
void check_choice(std::string_view name, Enum value, const Names& names) {
  if (static_cast<std::size_t>(value) >= std::size(names))
    reject("{} is number {}, expected one of {}", name, int(value), fmt::join(names, ", "));
}

int axis_of(JoinAxis join) { return join == JoinAxis::channels ? 1 : 2; }

void check_join(const TensorDesc& x, TensorDesc x2, JoinAxis join) {
  check_tensor("x2", x2, x.shape.size(), x.shape.size());
  Dims shape = x.shape;
  const int axis = axis_of(join);
  shape[axis] = x2.shape[axis];
  expect_tensor("x2", x2, x.dtype, shape);
  if (std::min(x.shape[axis], x2.shape[axis]) == 0) {
    reject("x is {} and x2 is {}, expected both to have a size on the axis that joins them",
           to_string(x.shape), to_string(x2.shape));
  }
}

void check_coefficients(std::string_view name, TensorDesc& desc, DType dtype, const Dims& image,
                        bool may_be_per_sample) {
  check_tensor(name, desc, 1, may_be_per_sample ? 2 : 1);
  expect_tensor(name, desc, desc.dtype == DType::f32 ? DType::f32 : dtype,
                desc.shape.size() == 1 ? Dims(image[1]) : Dims{image[0], image[1]});
}

void check_statistics(std::string_view name, TensorDesc& desc, const Dims& output) {
  check_tensor(name, desc, 1, 2);
  const std::int64_t groups = statistics_groups(desc);
  const bool fits = desc.shape.size() == 1
                        ? desc.shape[0] == output[1]
                        : desc.shape[0] == output[0] && groups > 0 && output[1] % groups == 0;
  if (!fits || desc.dtype != DType::f32 || !is_packed(desc, Layout::nchw)) {
    reject(
        "{} is {} of shape {} with strides {}, expected packed f32 for each of the {} channels, or "
        "for each of the {} samples and a number of groups that divides the channels",
        name, to_string(desc.dtype), to_string(desc.shape), to_string(desc.strides), output[1],
        output[0]);
  }
  if (desc.element_count() > 0 && std::ranges::count(output, 0) > 0)
    reject("got {} for an output of shape {}, expected one with elements", name, to_string(output));
}

// The problem has the operands that come before this one.
Role check_gradient_operand(const Problem& problem, Operand operand, TensorDesc& desc) {
  const std::string_view name = to_string(operand);
  const TensorDesc& output = problem.output();
  if (operand == Operand::saved) {
    if (has(problem, Operand::mean) || problem.options().norm.kind != NormKind::none)
      reject("got saved beside a norm or statistics, expected only one of them");
    expect_packed_nhwc("with saved, the output", output);
  } else if (!has(problem, Operand::saved)) {
    reject("got {} without saved, expected both", name);
  }
  if (is_like_output(operand)) {
    check_tensor(name, desc, output.shape.size(), output.shape.size());
    expect_tensor(name, desc, output.dtype, output.shape);
    expect_packed_nhwc(name, desc);
    return Role::epilogue_input;
  }
  check_channel_floats(name, desc, output.shape);
  if (!is_summary(operand)) return Role::epilogue_input;
  if (desc.element_count() > 0 && output.element_count() == 0)
    reject("got {} for an output of shape {}, expected one with elements", name,
           to_string(output.shape));
  return Role::side_output;
}

}  // namespace

void expect_pair(std::string_view names, const std::optional<TensorDesc>& first,
                 const std::optional<TensorDesc>& second) {
  if (first.has_value() == second.has_value() && (!first || first->shape == second->shape)) return;
  reject("got {} of shapes [{}] and [{}], expected both with one shape", names,
         to_string(first.value_or(TensorDesc()).shape),
         to_string(second.value_or(TensorDesc()).shape));
}

void check_channel_floats(std::string_view name, TensorDesc& desc, const Dims& image) {
  check_tensor(name, desc, 1, 2);
  const bool fits = desc.shape == Dims(image[1]) || desc.shape == Dims{image[0], image[1]};
  if (fits && desc.dtype == DType::f32 && is_packed(desc, Layout::nchw)) return;
  reject("{0} is {1} of shape {2} with strides {3}, expected packed f32 of shape {4} or {5}x{4}",
         name, to_string(desc.dtype), to_string(desc.shape), to_string(desc.strides), image[1],
         image[0]);
}

void expect_packed_nhwc(std::string_view name, const TensorDesc& desc) {
  if (is_packed(desc, Layout::nhwc)) return;
  reject("{} ({}) has strides {}, expected packed nhwc", name, to_string(desc.shape),
         to_string(desc.strides));
}

Dims image_shape_of(const Dims& x, const TensorDesc* x2, const Prologue& prologue) {
  Dims shape = x;
  const int joined = axis_of(prologue.join);
  if (x2 != nullptr) shape[joined] = checked_add(shape[joined], x2->shape[joined]);
  if (prologue.upsample == Dims(1)) return shape;
  for (int axis = 2; axis < shape.size(); ++axis)
    shape[axis] = checked_mul(shape[axis], prologue.upsample[axis - 2]);
  return shape;
}

Dims resolve_image(const TensorDesc& x, const std::optional<TensorDesc>& x2, Prologue& prologue) {
  check_choice("pad_mode", prologue.padding_mode, padding_mode_names);
  check_choice("join", prologue.join, join_axis_names);
  if (!x2) prologue.join = JoinAxis::channels;
  if (!x2 && prologue.upsample == Dims(1)) return x.shape;
  if (x2) check_join(x, *x2, prologue.join);
  spell_out("upsample", prologue.upsample, x.shape.size() - 2, 1);
  if (std::ranges::max(prologue.upsample) == 1) prologue.upsample = 1;
  TensorDesc image{x.dtype, image_shape_of(x.shape, x2 ? &*x2 : nullptr, prologue), x.shape};
  for (int axis = 0; axis < image.shape.size(); ++axis) image.strides[axis] = 0;
  check_tensor("the joined and upsampled image", image, 3, Dims::capacity);
  return image.shape;
}

void check_padding(PaddingMode mode, const Dims& image, const Dims& before, const Dims& after) {
  if (mode == PaddingMode::zeros) return;
  for (int axis = 0; axis < before.size(); ++axis) {
    const auto [least, most] = std::minmax({before[axis], after[axis]});
    const std::int64_t limit = image[axis + 2] - (mode == PaddingMode::reflect ? 1 : 0);
    if (least < 0 || (most > limit && mode != PaddingMode::replicate)) {
      reject("{} padding is {}:{} on spatial axis {}, expected {}", padding_mode_names[int(mode)],
             before[axis], after[axis], axis,
             least < 0 ? "no negative amount" : fmt::format("at most {} on this image", limit));
    }
  }
}

void resolve_norm(PixelNorm& norm, std::int64_t channels) {
  check_choice("norm", norm.kind, norm_names);
  if (norm.kind == NormKind::none) norm = {};
  if (!(norm.epsilon >= 0) || !std::isfinite(norm.epsilon) || !std::isfinite(norm.factor)) {
    reject("epsilon is {} and norm_factor is {}, expected finite numbers and no negative epsilon",
           norm.epsilon, norm.factor);
  }
  if (norm.kind != NormKind::none && channels > PixelNorm::most_channels)
    reject("got a norm over {} channels, expected at most {}", channels, PixelNorm::most_channels);
}

Role check_block_operand(const Problem& problem, Operand operand, TensorDesc& desc) {
  const std::string_view name = to_string(operand);
  const Pass pass = problem.pass();
  const DType dtype = problem.dtype();
  if (operand == Operand::x2) {
    check_tensor(name, desc, 3, Dims::capacity);
    return Role::factor;
  }
  if (dtype == DType::f64 && operand != Operand::addend)
    reject("got {} in f64, expected f32, f16 or bf16", name);
  if (operand <= Operand::input_shift) {
    const Dims image = pass == Pass::backward_data ? problem.y().shape : problem.image_shape();
    check_coefficients(name, desc, dtype, image, true);
    return Role::prologue_input;
  }
  if (pass > Pass::backward_data)
    reject("{} got {}, expected it only with forward or backward_data", to_string(pass), name);
  if (operand >= Operand::saved) return check_gradient_operand(problem, operand, desc);
  const Dims& output = problem.output().shape;
  if (operand >= Operand::mean) {
    check_statistics(name, desc, output);
    return Role::side_output;
  }
  if (operand == Operand::addend) {
    check_tensor(name, desc, output.size(), output.size());
    expect_tensor(name, desc, dtype, output);
  } else {
    if (operand != Operand::scale && problem.options().norm.kind == NormKind::none)
      reject("got {} without a norm, expected one of layer, rms and l2", name);
    check_coefficients(name, desc, dtype, output, false);
  }
  return Role::epilogue_input;
}

}  // namespace faltung
