#include "support/random_block.hpp"

#include <algorithm>
#include <random>

#include "faltung/error.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung::test {
namespace {

class BlockGenerator {
 public:
  BlockGenerator(const Problem& problem, std::uint64_t seed)
      : pass_(problem.pass()),
        dtype_(problem.dtype()),
        operands_(operands_of(problem)),
        options_(problem.options()),
        random_(seed) {}

  Problem make() {
    const bool is_tidy = chance(65);
    const Layout layout = is_tidy ? Layout::nhwc : nearest_layout(operands_.x);
    if (is_tidy) operands_.x = TensorDesc::packed(dtype_, operands_.x.shape, layout);
    const std::optional<TensorDesc> y = std::exchange(operands_.y, std::nullopt);
    if (pass_ != Pass::backward_data) move_pixels();
    const Problem plain(pass_, operands_, options_);
    const bool keeps_y = !is_tidy && y && y->shape == plain.y().shape;
    operands_.y = keeps_y ? y : TensorDesc::packed(dtype_, plain.y().shape, layout);
    if (chance(30)) options_.prologue.activation = static_cast<Activation>(below(10));
    if (dtype_ != DType::f64 && chance(30))
      add_affine(pass_ == Pass::backward_data ? plain.y().shape : plain.image_shape());
    if (pass_ != Pass::backward_filter) {
      add_epilogue(Problem(pass_, operands_, options_).output(), layout);
    } else if (chance(30)) {
      operands_.bias = TensorDesc::packed(dtype_, plain.y().shape[1]);
    }
    return {pass_, operands_, options_};
  }

 private:
  std::int64_t below(std::int64_t count) { return std::int64_t(random_() % count); }
  bool chance(int percent) { return below(100) < percent; }

  void move_pixels() {
    Prologue& prologue = options_.prologue;
    Dims image = operands_.x.shape;
    if (chance(30)) {
      prologue.upsample = Dims();
      for (int axis = 2; axis < image.size(); ++axis) {
        const std::int64_t factor = 1 + below(3);
        prologue.upsample.push_back(factor);
        operands_.x.shape[axis] = (image[axis] + factor - 1) / factor;
      }
    }
    prologue.join = chance(50) ? JoinAxis::channels : JoinAxis::time;
    const int joined = prologue.join == JoinAxis::channels ? 1 : 2;
    if (const std::int64_t size = operands_.x.shape[joined]; size > 1 && chance(40)) {
      std::int64_t first = 1 + below(size - 1);
      if (first > 8 && chance(70)) first -= first % 8;
      Dims rest = operands_.x.shape;
      rest[joined] -= operands_.x.shape[joined] = first;
      operands_.x2 =
          TensorDesc::packed(dtype_, rest, chance(85) ? nearest_layout(operands_.x) : Layout::nchw);
    }
    if (chance(60)) return;
    prologue.padding_mode = static_cast<PaddingMode>(1 + below(3));
    for (Dims* side : {&options_.padding.before, &options_.padding.after}) {
      for (int axis = 0; axis < side->size(); ++axis)
        (*side)[axis] = std::clamp<std::int64_t>((*side)[axis] + below(2), 0, image[axis + 2] - 1);
    }
  }

  TensorDesc coefficients(const Dims& shape, DType dtype) {
    TensorDesc desc = TensorDesc::packed(dtype, shape);
    if (shape.size() == 1 && chance(10)) desc.strides[0] = -2;
    if (chance(10)) desc.alignment = int(size_of(dtype));
    return desc;
  }

  DType any_type() { return chance(50) ? DType::f32 : dtype_; }

  void add_affine(const Dims& image) {
    const DType dtype = any_type();
    for (const Operand operand : {Operand::input_scale, Operand::input_shift}) {
      if (chance(20)) continue;
      set_operand(operands_, operand,
                  coefficients(chance(50) ? Dims(image[1]) : Dims{image[0], image[1]},
                               chance(90) ? dtype : any_type()));
    }
  }

  void add_saved(const Dims& output) {
    options_.activation = static_cast<Activation>(below(10));
    operands_.saved = TensorDesc::packed(dtype_, output, Layout::nhwc);
    if (chance(30)) operands_.preactivation = operands_.saved;
    if (chance(10)) operands_.saved->alignment = int(size_of(dtype_));
    const bool has_samples = chance(35);
    const auto floats = [&] {
      TensorDesc desc = TensorDesc::packed(
          DType::f32, has_samples && chance(70) ? Dims{output[0], output[1]} : Dims(output[1]));
      if (chance(5)) desc.alignment = sizeof(float);
      return desc;
    };
    for (const Operand operand :
         {Operand::saved_mean, Operand::saved_scale, Operand::saved_shift}) {
      if (chance(80)) set_operand(operands_, operand, floats());
    }
    if (chance(80)) operands_.sum = operands_.product_sum = floats();
  }

  void add_epilogue(const TensorDesc& plain_output, Layout layout) {
    const Dims& output = plain_output.shape;
    if (chance(30)) options_.activation = static_cast<Activation>(below(10));
    if (chance(35)) {
      operands_.addend = TensorDesc::packed(dtype_, output, chance(85) ? layout : Layout::nchw);
      options_.gamma = chance(50) ? 1 : -0.75;
    }
    if (dtype_ == DType::f64) return;
    if (chance(35)) operands_.scale = coefficients(output[1], any_type());
    if (operands_.scale && operands_.bias) operands_.bias = coefficients(output[1], any_type());
    if (is_packed(plain_output, Layout::nhwc) && chance(35)) return add_saved(output);
    if (chance(35)) {
      options_.norm = {static_cast<NormKind>(1 + below(3)), 1e-3, chance(50) ? 1 : 2.5};
      if (chance(70)) operands_.norm_scale = coefficients(output[1], any_type());
      if (chance(50)) operands_.norm_shift = coefficients(output[1], any_type());
    }
    if (chance(70)) return;
    std::int64_t groups = 1 + below(8);
    while (output[1] % groups != 0) --groups;
    operands_.mean = operands_.variance =
        TensorDesc::packed(DType::f32, chance(40) ? Dims(output[1]) : Dims{output[0], groups});
  }

  Pass pass_;
  DType dtype_;
  Operands operands_;
  Options options_;
  std::mt19937_64 random_;
};

}  // namespace

std::vector<std::pair<std::string, std::string>> training_blocks() {
  const std::string before =
      " input_scale=channel input_scale_dtype=f32 input_shift=channel input_shift_dtype=f32 "
      "input_activation=";
  const std::string sample = " input_scale=sample input_shift=sample input_activation=";
  const std::string after =
      " saved=1 saved_mean=channel saved_scale=channel saved_shift=channel sums=channel "
      "activation=";
  const std::string instance =
      " saved=1 saved_mean=sample saved_scale=sample saved_shift=channel sums=sample activation=";
  const std::string residual =
      " saved=1 saved_mean=channel preactivation=1 sums=channel beta=1 activation=relu";
  const std::string statistics = " bias=1 statistics=channel";
  return {
      {"pointwise", "x=3x72x9x11 w=264x72x1x1" + statistics + before + "relu"},
      {"pointwise", "x=9x16x50x41 w=40x16x1x1" + statistics},
      {"pointwise", "x=2x24x9x12 w=96x24x1x1 stride=2" + statistics + before + "silu"},
      {"pointwise", "backward_data x=3x200x9x11 w=72x200x1x1" + after + "gelu"},
      {"pointwise", "backward_data x=9x72x50x41 w=16x72x1x1" + residual},
      {"pointwise", "backward_filter x=5x136x19x11 w=40x136x1x1" + before + "hardswish"},
      {"pointwise", "x=5x72x19x11 w=264x72x1x1 bias=1 statistics=8" + sample + "silu"},
      {"pointwise", "x=70x16x20x13 w=40x16x1x1" + statistics + sample + "relu"},
      {"pointwise", "backward_data x=70x136x9x15 w=24x136x1x1 beta=1" + instance + "leaky_relu"},
      {"pointwise", "backward_filter x=37x136x6x8 w=40x136x1x1" + sample + "relu"},
      {"dense", "x=5x48x5x6 w=72x48x3x3 pad=1" + statistics + before + "relu"},
      {"dense", "x=2x32x5x9x20 w=32x32x3x3x3 pad=1 bias=1 statistics=32" + sample + "leaky_relu"},
      {"dense", "backward_data x=5x72x7x7 w=32x72x3x3 pad=1" + residual},
      {"dense",
       "backward_data x=2x32x14x22 w=48x32x3x3 pad=1 stride=2 addend=1" + instance + "silu"},
      {"dense", "backward_filter x=3x48x13x20 w=40x48x3x3 pad=1" + before + "relu"},
      {"dense",
       "backward_filter x=2x16x3x9x20 x2=2x24x3x9x20 w=32x40x3x3x3 pad=1" + sample + "silu"},
      {"stacked", "x=2x16x9x17x20 x2=2x16x9x17x20 w=32x32x3x3x3 pad=1 bias=1 statistics=32" +
                      sample + "leaky_relu"},
      {"stacked", "backward_data x=2x32x9x17x20 w=16x32x3x3x3 pad=1" + instance + "leaky_relu"},
      {"stacked",
       "x=9x16x12x13 w=24x16x3x3 pad=1 pad_mode=reflect addend=1 norm=layer" + statistics},
      {"stacked",
       "backward_filter x=2x16x5x9x20 x2=2x16x5x9x20 w=32x32x3x3x3 pad=1" + sample + "leaky_relu"},
      {"banded", "x=3x24x13x20 w=24x1x5x5 groups=24 pad=2 scale=1 bias=1 bias_dtype=f32"},
      {"banded", "backward_filter x=3x24x13x20 w=24x1x5x5 groups=24 pad=2 bias=1"},
      {"grouped", "x=3x32x300 w=32x8x5 groups=4 pad=2" + statistics + before + "relu6"},
      {"grouped", "backward_data x=3x24x9x14 w=24x4x3x3 groups=6 pad=1" + after + "gelu_tanh"},
      {"grouped",
       "backward_filter x=3x32x13x20 w=32x8x3x3 groups=4 pad=1 bias=1" + sample + "relu"},
      {"thin", "x=3x3x30x34 w=40x3x3x3 stride=2 pad=1" + statistics},
      {"thin", "backward_data x=2x32x6x9x16 w=3x32x1x1x1" + instance + "leaky_relu"},
      {"thin", "backward_filter x=2x32x6x9x16 w=3x32x1x1x1" + sample + "leaky_relu"},
      {"thin", "x=3x40x21x34 w=6x40x3x3 pad=1" + statistics + before + "relu"},
      {"thin", "x=3x8x21x34 w=40x8x3x3 pad=1 statistics=5" + sample + "silu"},
      {"thin", "backward_data x=3x4x22x34 w=32x4x3x3 pad=1 stride=2 beta=1" + instance + "relu"},
      {"thin", "backward_filter x=3x6x21x34 w=40x6x3x3 pad=1" + before + "relu"},
      {"depthwise", "x=9x40x30x33 w=40x1x3x3 groups=40 pad=1" + statistics + before + "silu"},
      {"depthwise", "x=2x328x9x12 w=328x1x5x5 groups=328 pad=2 stride=2 statistics=8"},
      {"depthwise",
       "backward_data x=3x24x14x18 w=24x1x3x3 groups=24 pad=1 stride=2" + after + "hardswish"},
      {"depthwise", "backward_data x=3x20x150 w=20x1x7 groups=20 pad=3 saved=1 activation=sigmoid"},
      {"depthwise", "backward_filter x=3x24x13x20 w=24x1x3x3 groups=24 pad=1" + sample + "relu6"}};
}

std::optional<Problem> random_block(Flavour flavour, std::uint64_t seed) {
  const Problem problem = random_problem(flavour, seed);
  // The filter's gradient has no epilogue.
  if (problem.pass() == Pass::backward_bias ||
      (problem.pass() == Pass::backward_filter && seed % 2 != 0))
    return std::nullopt;
  try {
    const Problem block = BlockGenerator(problem, seed).make();
    return block_parts(block) == BlockParts() ? std::nullopt : std::optional(block);
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

}  // namespace faltung::test
