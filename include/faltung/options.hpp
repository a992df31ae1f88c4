// Everything about a convolution except its tensors.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "faltung/activation.hpp"
#include "faltung/block.hpp"
#include "faltung/tensor.hpp"

#pragma GCC visibility push(default)
namespace faltung {

/// The amounts around the input. One value serves every spatial axis; a negative one crops.
struct Padding {
  enum class Rule : std::uint8_t { given, same, causal, full };

  constexpr Padding(std::int64_t everywhere = 0) : before(everywhere), after(everywhere) {}
  Padding(std::initializer_list<std::int64_t> per_axis) : before(per_axis), after(per_axis) {}
  Padding(const Dims& per_axis) : before(per_axis), after(per_axis) {}
  constexpr explicit Padding(Rule rule) : rule(rule) {}

  static Padding uneven(const Dims& before, const Dims& after) {
    Padding padding(before);
    padding.after = after;
    return padding;
  }

  bool operator==(const Padding&) const = default;

  Rule rule = Rule::given;
  Dims before;
  Dims after;
};

/// No padding.
inline constexpr Padding valid = 0;
/// The output has ceil(input / stride) positions. An odd zero goes after.
inline constexpr Padding same(Padding::Rule::same);
/// All padding goes before, so that no output sees a later input.
inline constexpr Padding causal(Padding::Rule::causal);
/// An output for every position at which the filter meets the input.
inline constexpr Padding full(Padding::Rule::full);

/// What a pass does to its image as it reads it: to x, or to dy in backward-data. In order, it
/// joins x and x2, applies the input scale, the input shift and the activation, rounds to the
/// image's type, upsamples, and pads.
struct Prologue {
  Activation activation = Activation::none;
  double slope = default_slope;
  /// These three are for the passes that read x.
  PaddingMode padding_mode = PaddingMode::zeros;
  /// How often each pixel is repeated along each axis.
  Dims upsample = 1;
  JoinAxis join = JoinAxis::channels;

  bool operator==(const Prologue&) const = default;
};

/// Which departures from plain arithmetic an algorithm may make.
struct MathPolicy {
  /// f32 products may round their inputs to 10 bits of mantissa.
  bool allow_tf32 = false;
  /// f16 may accumulate in f16.
  bool allow_half_accumulation = false;
  /// Only algorithms whose results repeat bit for bit.
  bool deterministic = false;
  /// Winograd, the FFT and zero-filled tiles. They keep each output's error bound, but its last
  /// bits may then change with data outside its window.
  bool allow_transforms = true;

  bool operator==(const MathPolicy&) const = default;
};

/// Every pass ends in an epilogue, of which a problem may have any part:
/// out = activation(norm(alpha * scale * result + beta * out + gamma * addend + bias)).
/// Operands::saved turns the activation into its gradient.
struct Options {
  Dims stride = 1;
  Padding padding = 0;
  Dims dilation = 1;
  std::int64_t groups = 1;
  /// True convolution, with the filter reversed on every spatial axis.
  bool flip = false;
  double alpha = 1;
  /// With 0 the old output is never read.
  double beta = 0;
  Activation activation = Activation::none;
  MathPolicy math = {};
  Prologue prologue = {};
  /// Of the activation, if that is leaky_relu.
  double slope = default_slope;
  double gamma = 1;
  PixelNorm norm = {};

  bool operator==(const Options&) const = default;
};

}  // namespace faltung
#pragma GCC visibility pop
