// What lies between the convolutions of a network, each as a pass or two over its tensors. There is
// one way to run each, so nothing is raced. They take f32, f16 and bf16, and no empty tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "faltung/activation.hpp"
#include "faltung/tensor.hpp"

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
};

/// A GPU folds a dozen filters in one launch. Their addresses follow each other.
using StreamingOp = std::variant<Normalization, ImageMean, std::vector<Folding>>;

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
