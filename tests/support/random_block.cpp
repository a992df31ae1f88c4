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
      add_epilogue(plain.output().shape, layout);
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

  void add_epilogue(const Dims& output, Layout layout) {
    if (chance(30)) options_.activation = static_cast<Activation>(below(10));
    if (chance(35)) {
      operands_.addend = TensorDesc::packed(dtype_, output, chance(85) ? layout : Layout::nchw);
      options_.gamma = chance(50) ? 1 : -0.75;
    }
    if (dtype_ == DType::f64) return;
    if (chance(35)) operands_.scale = coefficients(output[1], any_type());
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

std::optional<Problem> random_block(Flavour flavour, std::uint64_t seed) {
  const Problem problem = random_problem(flavour, seed);
  // Few kernels fuse anything into the filter's gradient.
  if (problem.pass() == Pass::backward_bias ||
      (problem.pass() == Pass::backward_filter && seed % 3 != 0))
    return std::nullopt;
  try {
    const Problem block = BlockGenerator(problem, seed).make();
    return block_parts(block) == BlockParts() ? std::nullopt : std::optional(block);
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

}  // namespace faltung::test
