// What lies between the convolutions of a network, each as a pass or two over its tensors. There is
// one way to run each, so nothing is raced. They take f32, f16 and bf16, and no empty tensor.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "faltung/options.hpp"

#pragma GCC visibility push(default)
namespace faltung {

/// y = activation((x - mean) / sqrt(variance + epsilon) * scale + shift), on packed nhwc images.
/// Its addresses are those of x, the scale and the shift if it has them, and y, which may be x.
struct Normalization {
  TensorDesc x;
  TensorDesc y;
  /// Each sample has a mean and a variance for each group of channels. With 0, x is only scaled.
  std::int64_t groups = 0;
  double epsilon = 1e-5;
  /// A value for each channel, or for each sample and channel, in any of the three types.
  std::optional<TensorDesc> scale = {};
  std::optional<TensorDesc> shift = {};
  Activation activation = Activation::none;
  double slope = default_slope;
};

/// The mean of each sample's channels. x is packed nhwc, and y is packed with one pixel.
struct ImageMean {
  TensorDesc x;
  TensorDesc y;
};

/// y = activation(norm(x) * scale + shift), over the channels of each pixel of packed nhwc images.
/// Its addresses are as those of a Normalization.
struct ChannelNorm {
  TensorDesc x;
  TensorDesc y;
  PixelNorm norm;
  /// A value for each channel, in any of the three types.
  std::optional<TensorDesc> scale = {};
  std::optional<TensorDesc> shift = {};
  Activation activation = Activation::none;
  double slope = default_slope;
};

/// Its addresses are those of x, which is packed nhwc, and of the packed f32 means and variances.
struct ImageStatistics {
  TensorDesc x;
  /// Each sample has both for each group of channels. With 0, each channel has them for the batch.
  std::int64_t groups = 0;
};

/// A norm whose statistics are known, with its activation, forward or backward. With
///     z = (x - mean) * scale + shift + addend * addend_scale   and   f = (dy + dy2) * gate +
///     offset,
/// it gives one of the results below. Operands that it lacks drop out. It needs x, and y or the
/// sums.
struct NormPass {
  enum class Result : std::uint8_t {
    /// activation(z) * f
    activation,
    /// f times the derivative at z, or at the preactivation
    gradient,
    /// That gradient * scale + (x - mean) * x_factor + constant
    input_gradient,
  };

  /// In the order of the addresses.
  enum Slot : std::uint8_t {
    /// Packed nhwc images of one type and shape. dy and dy2 may have gaps between their pixels.
    /// y may be x.
    x,
    addend,
    preactivation,
    dy,
    dy2,
    /// Packed f32, for each channel or for each sample and channel.
    mean,
    scale,
    shift,
    addend_scale,
    gate,
    offset,
    x_factor,
    constant,
    /// Like those, and both or neither: the sums of the result in the images' type, and of its
    /// products with x - mean.
    sum,
    product_sum,
    y,
  };
  static constexpr std::size_t slots = y + 1;
  static constexpr std::array<const char*, slots> slot_names{
      "x",        "addend", "preactivation", "dy",   "dy2",    "mean",
      "scale",    "shift",  "addend_scale",  "gate", "offset", "x_factor",
      "constant", "sum",    "product_sum",   "y"};

  std::array<std::optional<TensorDesc>, slots> operands = {};
  Result result = Result::activation;
  Activation activation = Activation::none;
  double slope = default_slope;
};

/// From a norm's statistics and parameters to the coefficients of its passes. Its addresses are
/// those of the means and the variances as ImageStatistics writes them, of the weight and the bias
/// if it has them, and of a packed f32 table. Each row of that has a value for each channel, or
/// with groups for each sample and channel.
struct NormTable {
  enum Row : std::uint8_t {
    /// As in a NormPass.
    mean,
    scale,
    shift,
    /// shift - mean * scale, for a prologue.
    input_shift,
    inverse_deviation,
    /// For running statistics.
    unbiased_variance,
  };
  static constexpr int rows = unbiased_variance + 1;

  /// Of the image.
  Dims shape;
  std::int64_t groups = 0;
  double epsilon = default_epsilon;
  /// A value for each channel, or with groups for each sample and channel, in any of the three
  /// types.
  std::optional<TensorDesc> weight = {};
  std::optional<TensorDesc> bias = {};
};

/// From the sums of a NormPass's gradient to the rest of the norm's. Its addresses are those of the
/// sums, the product sums and the NormTable, of the gradients of the weight and the bias, and of
/// the x_factor and the constant for the input's gradient. All others are like a row of the table.
struct NormGradientTerms {
  Dims shape;
  std::int64_t groups = 0;
  /// Whether the gradients of the weight and the bias have one value for each channel.
  bool adds_samples = true;
};

/// The gradients of a layer norm over the channels of each pixel. It takes the statistics anew. x,
/// dy and dx are packed nhwc. Its addresses are those of x, dy, the scale if it has one, the packed
/// f32 gradients of the scale and of the shift, and dx.
struct LayerNormGradient {
  static constexpr int most_channels = 1024;

  TensorDesc x;
  TensorDesc dy;
  TensorDesc dx;
  double epsilon = default_epsilon;
  /// A value for each channel, in any of the three types.
  std::optional<TensorDesc> scale = {};
};

/// Writes the image that a prologue makes of x and x2, with any strides. The addends are added
/// ahead of its activation. Its addresses are those of x, of x2, the scale and the shift if it has
/// them, of the addends, and of y.
struct ImageMap {
  struct Addend {
    TensorDesc desc;
    double factor = 1;
  };
  static constexpr std::size_t most_addends = 2;

  TensorDesc x;
  TensorDesc y;
  Prologue prologue = {};
  /// Before each axis, and 0 unless it has a padding mode. The shape of y gives that after it.
  Dims padding = 0;
  std::optional<TensorDesc> x2 = {};
  /// A value for each channel, or for each sample and channel, in any of the three types.
  std::optional<TensorDesc> scale = {};
  std::optional<TensorDesc> shift = {};
  /// Of the type and the shape of y.
  std::vector<Addend> addends = {};
};

/// Arithmetic on each output channel of a convolution, with `number` plus that channel's value.
struct ChannelTerm {
  enum class Kind : std::uint8_t { add, subtract, multiply, divide, divide_by_root };

  Kind kind = Kind::add;
  /// Packed, with a value for each channel or one for all.
  std::optional<TensorDesc> values = {};
  double number = 0;
};

/// Makes the filter and the bias of one convolution that does the work of `w` and its neighbours.
/// Its addresses are those of w, the terms' values, the folded filter and its packed bias.
struct Folding {
  static constexpr std::size_t most_terms = 8;

  TensorDesc w;
  /// Its type, which is also that of the bias, need not be that of w.
  TensorDesc folded;
  /// They follow the convolution, in order. Its own bias is the first.
  std::vector<ChannelTerm> terms = {};
  /// Whether w is the filter of a transposed convolution, and the groups of that.
  bool is_transposed = false;
  std::int64_t groups = 1;
  /// Nearest upsampling before a convolution of one group, without stride or dilation. The folded
  /// filter is then that of a transposed convolution with these strides. It has taps + upsample - 1
  /// taps on each axis, and takes a padding of taps - 1 - padding.
  Dims upsample = 1;
  /// For a convolution that takes w as it is. `folded` is then the packed f32 scale of its
  /// epilogue, and the bias has the type of w.
  bool leaves_filter = false;
  /// The bias is f32 whatever the filter's type. A rounded one has the same error in all pixels.
  bool has_wide_bias = false;
};

/// A GPU folds a dozen filters in one launch. Their addresses follow each other.
using StreamingOp =
    std::variant<Normalization, ImageMean, ChannelNorm, ImageStatistics, ImageMap,
                 std::vector<Folding>, NormPass, NormTable, NormGradientTerms, LayerNormGradient>;

/// From Engine::plan. Cheap to copy, safe to share between threads, and valid after its engine is
/// gone. Its results repeat bit for bit.
class StreamingPlan {
 public:
  std::size_t workspace_bytes() const;
  /// Queues the work on `stream`. `workspace` has workspace_bytes(), aligned to 16.
  void run(std::span<const void* const> addresses, void* workspace, Stream stream = {}) const;

 private:
  friend class Engine;
  struct [[gnu::visibility("hidden")]] State;
  explicit StreamingPlan(State state);
  std::shared_ptr<const State> state_;
};

}  // namespace faltung
#pragma GCC visibility pop
