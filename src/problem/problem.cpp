#include "faltung/problem.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "problem/block.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "problem/overlap.hpp"
#include "problem/shapes.hpp"
#include "problem/validation.hpp"

namespace faltung {
namespace {

void check_groups(Pass pass, const Dims& x, const Dims& w, std::int64_t groups) {
  const std::string_view x_name = name_in(pass, Operand::x);
  const std::string_view w_name = name_in(pass, Operand::w);
  if (groups < 1) reject("groups is {}, expected at least 1", groups);
  if (x[1] % groups != 0) {
    reject("{} has {} channels, expected a multiple of groups={}", x_name, x[1], groups);
  }
  if (w[0] % groups != 0) {
    reject("{} has {} output channels, expected a multiple of groups={}", w_name, w[0], groups);
  }
  if (w[1] != x[1] / groups) {
    reject("{} ({}) has {} input channels per group, expected {}: {} has {} channels and groups={}",
           w_name, to_string(w), w[1], x[1] / groups, x_name, x[1], groups);
  }
}

// The gradient of x would have to be split, or summed over its copies.
void expect_x_as_it_is(Pass pass, const Operands& operands, const Prologue& prologue) {
  if (pass == Pass::forward || pass == Pass::backward_filter) return;
  if (operands.x2 || prologue.upsample != Dims(1) || prologue.padding_mode != PaddingMode::zeros) {
    reject("{} got x2, upsample or pad_mode, expected them only with forward or backward_filter",
           to_string(pass));
  }
}

void check_outputs(const Problem& problem) {
  for (const OperandEntry& entry : problem.operands()) {
    if (!entry.is_written() || !overlaps_itself(entry.desc)) continue;
    reject("the output {} ({}, strides {}) overlaps itself, expected an address for each element",
           name_in(problem.pass(), entry.operand), to_string(entry.desc.shape),
           to_string(entry.desc.strides));
  }
}

// With one channel, x fits both layouts and only the filter's strides can tell what the caller
// uses.
Layout inferred_layout(const TensorDesc& x, const TensorDesc& w) {
  const bool ambiguous = is_packed(x, Layout::nchw) && is_packed(x, Layout::nhwc);
  if (!ambiguous) return nearest_layout(x);
  const int last = x.shape.size() - 1;
  const auto says_channels_last = [&](const TensorDesc& desc) {
    return desc.strides[1] == 1 && desc.strides[2] > 1 && desc.strides[last] == desc.shape[1];
  };
  return says_channels_last(x) || says_channels_last(w) ? Layout::nhwc : Layout::nchw;
}

}  // namespace

Problem::Problem(Pass pass, const Operands& operands, const Options& options)
    : pass_(pass), options_(options) {
  check_pass(pass);
  const auto name = [&](Operand operand) { return name_in(pass, operand); };
  const auto add_factor = [&](Operand operand, const TensorDesc& desc, int least, int most) {
    add(operand, operand == output_of(pass) ? Role::output : Role::factor, desc);
    check_tensor(name(operand), table_[count_ - 1].desc, least, most);
  };
  add_factor(Operand::x, operands.x, 3, Dims::capacity);
  add_factor(Operand::w, operands.w, 3, Dims::capacity);
  expect_filter(name(Operand::w), w(), name(Operand::x), x());
  const Dims image = resolve_image(x(), operands.x2, options_.prologue);
  expect_x_as_it_is(pass, operands, options_.prologue);
  check_groups(pass, image, w().shape, options.groups);
  resolve_geometry(image, w().shape, options_);
  check_padding(options_.prologue.padding_mode, image, options_.padding.before,
                options_.padding.after);

  const Dims y_shape = output_shape(image, w().shape, options_);
  add_factor(
      Operand::y,
      operands.y ? *operands.y : TensorDesc::packed(x().dtype, y_shape, inferred_layout(x(), w())),
      y_shape.size(), y_shape.size());
  expect_tensor(name(Operand::y), y(), x().dtype, y_shape);

  if (pass == Pass::backward_bias) {
    *this = backward_bias(y(), operands.bias.value_or(TensorDesc::packed(dtype(), y_shape[1])),
                          options);
    add_block_operands(operands);
    return;
  }
  resolve_operations(pass, options_);
  if (operands.bias) {
    const bool is_summed = pass == Pass::backward_filter;
    TensorDesc bias = *operands.bias;
    check_tensor(name(Operand::bias), bias, 1, 1);
    expect_bias(name(Operand::bias), bias, is_summed ? y() : output());
    add(Operand::bias, is_summed ? Role::side_output : Role::epilogue_input, bias);
  }
  add_block_operands(operands);
  check_outputs(*this);
}

void Problem::add(Operand operand, Role role, const TensorDesc& desc) {
  if (operand <= Operand::bias) {
    table_.at(first_ + count_++) = {operand, role, desc};
    return;
  }
  if (long_table_.empty()) long_table_.assign(&table_[first_], &table_[first_] + count_);
  long_table_.push_back({operand, role, desc});
}

void Problem::add_block_operands(const Operands& operands) {
  if (pass_ <= Pass::backward_data) resolve_norm(options_.norm, output().shape[1]);
  if (options_.norm.kind != NormKind::none && dtype() == DType::f64)
    reject("got a norm in f64, expected f32, f16 or bf16");
  if (!operands.addend) options_.gamma = 1;
  if (!std::isfinite(options_.gamma))
    reject("gamma is {}, expected a finite number", options_.gamma);
  expect_pair("a mean and a variance", operands.mean, operands.variance);
  expect_pair("a sum and a product_sum", operands.sum, operands.product_sum);
  for (auto place = std::size_t(Operand::x2); place < operand_count; ++place) {
    const auto operand = static_cast<Operand>(place);
    const std::optional<TensorDesc>& given = optional_operand(operands, operand);
    if (!given) continue;
    if (pass_ == Pass::backward_bias)
      reject("backward_bias got {}, expected only dy and db", to_string(operand));
    TensorDesc desc = *given;
    const Role role = check_block_operand(*this, operand, desc);
    add(operand, role, desc);
  }
}

Dims Problem::image_shape() const {
  return image_shape_of(x().shape, find_operand(*this, Operand::x2), options_.prologue);
}

Problem Problem::backward_bias(const TensorDesc& dy, const TensorDesc& db, const Options& options) {
  Options checked = options;
  resolve_operations(Pass::backward_bias, checked);
  Problem problem;
  problem.pass_ = Pass::backward_bias;
  problem.first_ = 2;
  problem.add(Operand::y, Role::factor, dy);
  problem.add(Operand::bias, Role::output, db);
  check_tensor("dy", problem.table_[2].desc, 3, Dims::capacity);
  check_tensor("db", problem.table_[3].desc, 1, 1);
  expect_bias("db", db, dy);
  problem.options_ = {.alpha = options.alpha, .beta = options.beta, .math = options.math};
  check_outputs(problem);
  return problem;
}

Problem Problem::transposed(const Operands& operands, const Options& options,
                            const Dims& output_padding) {
  TensorDesc x = operands.x;
  TensorDesc w = operands.w;
  check_tensor("x", x, 3, Dims::capacity);
  check_tensor("w", w, 3, Dims::capacity);
  expect_filter("w", w, "x", x);
  if (w.shape[0] != x.shape[1]) {
    reject("w ({}) has {} input channels on its first axis, expected {} like x", to_string(w.shape),
           w.shape[0], x.shape[1]);
  }
  if (options.groups < 1 || x.shape[1] % options.groups != 0) {
    reject("groups is {}, expected a divisor of the {} channels of x", options.groups, x.shape[1]);
  }
  const auto [y_shape, resolved] = transposed_geometry(x.shape, w.shape, options, output_padding);
  TensorDesc y =
      operands.y ? *operands.y : TensorDesc::packed(x.dtype, y_shape, inferred_layout(x, w));
  check_tensor("y", y, y_shape.size(), y_shape.size());
  expect_tensor("y", y, x.dtype, y_shape);
  if (operands.x2) reject("transposed got x2, expected it only with forward or backward_filter");
  Operands swapped = operands;
  swapped.x = y;
  swapped.y = x;
  return {Pass::backward_data, swapped, resolved};
}

const TensorDesc& Problem::output() const { return *find_operand(*this, output_of(pass_)); }

std::optional<TensorDesc> Problem::bias() const {
  const OperandEntry* entry = find(Operand::bias);
  return entry == nullptr ? std::nullopt : std::optional(entry->desc);
}

double Problem::flops() const {
  const auto outputs = static_cast<double>(y().element_count());
  if (pass_ == Pass::backward_bias || outputs == 0) return outputs;
  return 2 * outputs * static_cast<double>(w().element_count()) / static_cast<double>(w().shape[0]);
}

Problem Problem::gradient(Operand input) const {
  if (pass_ == Pass::backward_bias) {
    reject("the gradient of backward_bias is a broadcast, expected a pass that is a convolution");
  }
  for (const Activation activation : {options_.activation, options_.prologue.activation}) {
    if (activation == Activation::none) continue;
    reject("the problem has activation {}, expected none: differentiate the activation separately",
           to_string(activation));
  }
  BlockParts parts = block_parts(*this);
  parts.wide_bias = false;
  if (parts.bias_gradient || parts.statistics)
    reject("the problem has a side output, expected one output");
  if (parts.reshapes_image() || parts.extends_epilogue())
    reject("the problem is a block with more than a bias, expected a convolution alone");
  if (!reads(*this, input)) {
    reject("{} does not read {}, expected one of its inputs", to_string(pass_), to_string(input));
  }
  const TensorDesc result = packed_like(*find_operand(*this, input));
  if (input == Operand::bias) return backward_bias(output(), result, {.math = options_.math});

  // The three passes are the three partial derivatives of one trilinear form in x, w and y.
  constexpr std::array writers{Pass::backward_data, Pass::backward_filter, Pass::forward};
  Operands operands{x(), w(), y()};
  set_operand(operands, input, result);
  Options options = options_;
  options.beta = 0;
  return {writers[static_cast<std::size_t>(input)], operands, options};
}

const void* Tensors::address_of(const OperandEntry& entry) const {
  return entry.is_written() ? this->*output_slot(entry) : this->*input_slot(entry.operand);
}

void Tensors::set_address(const OperandEntry& entry, void* address) {
  if (entry.is_written()) {
    this->*output_slot(entry) = address;
  } else {
    this->*input_slot(entry.operand) = address;
  }
}

std::size_t Problem::hash() const {
  auto state = static_cast<std::uint64_t>(pass_);
  // The multiplications do not wait for each other.
  const auto mix = [&](std::int64_t value) {
    state = std::rotl(state, 23) + static_cast<std::uint64_t>(value) * 0x9e3779b97f4a7c15U;
  };
  for (const auto& [operand, role, desc] : operands()) {
    const bool empty = std::ranges::find(desc.shape, 0) != desc.shape.end();
    mix((int(operand) * 32 + desc.alignment) * 4 + static_cast<int>(desc.dtype));
    for (int axis = 0; axis < desc.shape.size(); ++axis) {
      mix(desc.shape[axis]);
      mix(empty ? 0 : effective_stride(desc, axis));
    }
  }
  const Options& o = options_;
  for (const Dims* dims :
       {&o.stride, &o.dilation, &o.padding.before, &o.padding.after, &o.prologue.upsample}) {
    std::ranges::for_each(*dims, mix);
  }
  // Adding zero turns -0.0 into 0.0, which compares equal to it.
  mix(std::bit_cast<std::int64_t>(o.alpha + 0.0));
  mix(std::bit_cast<std::int64_t>(o.beta + 0.0));
  mix(std::bit_cast<std::int64_t>(o.slope + 2 * o.prologue.slope + 0.0));
  mix(static_cast<std::int64_t>(o.activation));
  mix(static_cast<std::int64_t>(o.prologue.activation));
  mix(std::bit_cast<std::int64_t>(o.gamma + 2 * o.norm.factor + o.norm.epsilon + 0.0));
  mix((int(o.norm.kind) * 4 + int(o.prologue.padding_mode)) * 2 + int(o.prologue.join));
  for (const bool flag : {o.flip, o.math.allow_tf32, o.math.allow_half_accumulation,
                          o.math.deterministic, o.math.allow_transforms}) {
    mix(flag ? 1 : 0);
  }
  return state ^ (state >> 32U);
}

}  // namespace faltung
