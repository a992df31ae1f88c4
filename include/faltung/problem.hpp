// One pass of one convolution, as a value. It needs no device and holds no data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>

#include "faltung/options.hpp"
#include "faltung/tensor.hpp"

#pragma GCC visibility push(default)
namespace faltung {

/// With y = conv(x, w) + bias, the passes write y and the gradients of x, w and bias.
enum class Pass : std::uint8_t { forward, backward_data, backward_filter, backward_bias };

std::string_view to_string(Pass pass);

/// Tensors keep the names they have in the forward pass: a gradient goes by its tensor's name.
enum class Operand : std::uint8_t { x, w, y, bias };

struct Operands {
  TensorDesc x;
  TensorDesc w;
  /// When left out it is inferred, packed in the layout of x.
  std::optional<TensorDesc> y = {};
  /// One value per channel of the output. For the forward and backward-data passes.
  std::optional<TensorDesc> bias = {};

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
  DType dtype() const { return y().dtype; }
  const TensorDesc& x() const { return x_; }
  const TensorDesc& w() const { return w_; }
  const TensorDesc& y() const { return y_; }
  const std::optional<TensorDesc>& bias() const { return bias_; }
  /// The tensor that this pass writes.
  const TensorDesc& output() const;
  /// Stride, padding and dilation are spelled out for each axis.
  const Options& options() const { return options_; }

  /// Two for each multiply-add of the direct method, those on padding included.
  double flops() const;

  /// The problem that turns the gradient of the output, given in the output's place, into the
  /// gradient of `input`. Refused when there is an activation, and for backward_bias: neither
  /// gradient is a convolution.
  Problem gradient(Operand input) const;

  std::size_t hash() const;
  bool operator==(const Problem&) const = default;

 private:
  Problem() = default;

  Pass pass_ = Pass::forward;
  TensorDesc x_;
  TensorDesc w_;
  TensorDesc y_;
  std::optional<TensorDesc> bias_;
  Options options_;
};

/// The text form. Problem::parse gives the same problem back.
std::string to_string(const Problem& problem);
std::ostream& operator<<(std::ostream& stream, const Problem& problem);

/// The addresses for one run. A pass sets the inputs it reads, and `out`.
struct Tensors {
  const void* x = nullptr;
  const void* w = nullptr;
  const void* dy = nullptr;
  const void* bias = nullptr;
  void* out = nullptr;
};

}  // namespace faltung
#pragma GCC visibility pop

template <>
struct std::hash<faltung::Problem> {
  std::size_t operator()(const faltung::Problem& problem) const { return problem.hash(); }
};
