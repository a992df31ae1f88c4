// One pass of one convolution, as a value. It needs no device and holds no data.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "faltung/options.hpp"
#include "faltung/tensor.hpp"

#pragma GCC visibility push(default)
namespace faltung {

/// With y = conv(x, w) + bias, the passes write y and the gradients of x, w and bias.
enum class Pass : std::uint8_t { forward, backward_data, backward_filter, backward_bias };

std::string_view to_string(Pass pass);

/// Tensors keep the names they have in the forward pass: a gradient goes by its tensor's name.
enum class Operand : std::uint8_t {
  x,
  w,
  y,
  bias,
  x2,
  input_scale,
  input_shift,
  scale,
  addend,
  norm_scale,
  norm_shift,
  mean,
  variance,
  saved,
  saved_mean,
  saved_scale,
  saved_shift,
  preactivation,
  sum,
  product_sum
};
inline constexpr std::size_t operand_count = 20;

/// What a pass does with an operand. It multiplies two factors and sums the products, or just sums
/// dy. A side output is a further sum that it has the terms for.
enum class Role : std::uint8_t { factor, prologue_input, epilogue_input, output, side_output };

/// One row of a problem's table of operands.
struct OperandEntry {
  Operand operand = Operand::x;
  Role role = Role::factor;
  TensorDesc desc = {};

  bool is_written() const { return role >= Role::output; }
  bool operator==(const OperandEntry&) const = default;
};

struct Operands {
  TensorDesc x;
  TensorDesc w;
  /// When left out it is inferred, packed in the layout of x.
  std::optional<TensorDesc> y = {};
  /// The forward and backward-data passes add one value to each channel of their output.
  /// Backward-filter writes the bias gradient, as a side output with the same alpha and beta.
  /// Either may be f32 where the factors have a half type.
  std::optional<TensorDesc> bias = {};

  /// The second part of the image, which follows x on the axis of Prologue::join.
  std::optional<TensorDesc> x2 = {};
  /// A value for each channel of the image, or for each sample and channel. Like the scale and the
  /// norm's two, they have the factors' type or f32.
  std::optional<TensorDesc> input_scale = {};
  std::optional<TensorDesc> input_shift = {};
  /// A value for each channel of the output. From here on, all are for forward and backward-data.
  std::optional<TensorDesc> scale = {};
  /// A residual input, of the output's type and shape.
  std::optional<TensorDesc> addend = {};
  /// For each channel. They follow Options::norm.
  std::optional<TensorDesc> norm_scale = {};
  std::optional<TensorDesc> norm_shift = {};
  /// Side outputs, both or neither, packed and in f32: of the output as it is stored, for each
  /// channel, or for each sample and group of channels. The variance divides by the count.
  std::optional<TensorDesc> mean = {};
  std::optional<TensorDesc> variance = {};

  /// What a norm and its activation read in the forward pass. With it, the epilogue ends in the
  /// activation's gradient, and not in the activation: it multiplies by the derivative at
  /// (saved - saved_mean) * saved_scale + saved_shift. It and the output are packed nhwc.
  std::optional<TensorDesc> saved = {};
  /// Packed f32, for each channel or for each sample and channel.
  std::optional<TensorDesc> saved_mean = {};
  std::optional<TensorDesc> saved_scale = {};
  std::optional<TensorDesc> saved_shift = {};
  /// Like `saved`. The derivative is taken here instead, as after a residual sum.
  std::optional<TensorDesc> preactivation = {};
  /// Side outputs for the norm's gradient, both or neither, and like saved_mean: the sums of the
  /// output as it is stored, and of its products with saved - saved_mean.
  std::optional<TensorDesc> sum = {};
  std::optional<TensorDesc> product_sum = {};

  bool operator==(const Operands&) const = default;
};

// The pragma does not reach a class that an internal header has declared first.
/// Immutable and always valid: whatever makes one throws InvalidArgument on bad input.
class [[gnu::visibility("default")]] Problem {
 public:
  /// The backward_bias pass keeps only y and bias, and infers a bias that is left out.
  Problem(Pass pass, const Operands& operands, const Options& options = {});

  /// The sum of dy over all axes but the channels. Of the options, alpha, beta and math count.
  static Problem backward_bias(const TensorDesc& dy, const TensorDesc& db,
                               const Options& options = {});

  /// The transposed convolution of `operands.x` into `operands.y`, with a filter of input channels,
  /// output channels per group, space. The result is a backward_data problem, in which the input is
  /// called y and the output x.
  static Problem transposed(const Operands& operands, const Options& options = {},
                            const Dims& output_padding = 0);

  /// Reads the text form, such as "forward x=8x64x56x56 w=64x64x3x3 pad=1 dtype=bf16".
  static Problem parse(std::string_view text);

  Pass pass() const { return pass_; }
  /// The type of the factors.
  DType dtype() const { return y().dtype; }
  std::span<const OperandEntry> operands() const {
    return long_table_.empty() ? std::span(&table_[first_], count_) : std::span(long_table_);
  }
  /// Null when the problem has no such operand.
  const OperandEntry* find(Operand operand) const {
    for (const OperandEntry& entry : operands()) {
      if (entry.operand == operand) return &entry;
    }
    return nullptr;
  }
  const TensorDesc& x() const { return table_[0].desc; }
  const TensorDesc& w() const { return table_[1].desc; }
  const TensorDesc& y() const { return table_[2].desc; }
  std::optional<TensorDesc> bias() const;
  /// What the filter slides over, without padding: x, joined with x2 and upsampled.
  Dims image_shape() const;
  /// The tensor that this pass writes.
  const TensorDesc& output() const;
  /// Stride, padding and dilation are spelled out for each axis.
  const Options& options() const { return options_; }

  /// Two for each multiply-add of the direct method, those on padding included.
  double flops() const;

  /// The problem that turns the gradient of the output, given in the output's place, into the
  /// gradient of `input`. Refused for backward_bias, and for a block with more than a bias: those
  /// gradients are no convolutions.
  Problem gradient(Operand input) const;

  std::size_t hash() const;
  bool operator==(const Problem&) const = default;

 private:
  Problem() = default;

  void add(Operand operand, Role role, const TensorDesc& desc);
  void add_block_operands(const Operands& operands);

  Pass pass_ = Pass::forward;
  /// It starts with x, w and y. The rows in use start at y if the pass has no x and w.
  std::array<OperandEntry, 4> table_;
  /// All rows, if they go past the bias. Other problems allocate nothing.
  std::vector<OperandEntry> long_table_;
  std::uint8_t first_ = 0;
  std::uint8_t count_ = 0;
  Options options_;
};

/// The text form. Problem::parse gives the same problem back.
std::string to_string(const Problem& problem);
std::ostream& operator<<(std::ostream& stream, const Problem& problem);

/// The addresses for one run. A pass sets the inputs it reads, `out` and its side outputs.
struct Tensors {
  /// For code that walks a problem's table of operands.
  const void* address_of(const OperandEntry& entry) const;
  void set_address(const OperandEntry& entry, void* address);

  const void* x = nullptr;
  const void* w = nullptr;
  const void* dy = nullptr;
  const void* bias = nullptr;
  void* out = nullptr;
  void* db = nullptr;
  /// What beta multiplies in the place of the old output, in a forward or backward-data pass. It
  /// has the strides and the alignment of `out`, which must have no gaps.
  const void* residual = nullptr;
  const void* x2 = nullptr;
  const void* input_scale = nullptr;
  const void* input_shift = nullptr;
  const void* scale = nullptr;
  const void* addend = nullptr;
  const void* norm_scale = nullptr;
  const void* norm_shift = nullptr;
  void* mean = nullptr;
  void* variance = nullptr;
  const void* saved = nullptr;
  const void* saved_mean = nullptr;
  const void* saved_scale = nullptr;
  const void* saved_shift = nullptr;
  const void* preactivation = nullptr;
  void* sum = nullptr;
  void* product_sum = nullptr;
};

}  // namespace faltung
#pragma GCC visibility pop

template <>
struct std::hash<faltung::Problem> {
  std::size_t operator()(const faltung::Problem& problem) const { return problem.hash(); }
};
