// The kinds of steps that a block has around its convolution. GPU kernels include this header too,
// so it includes nothing.
#pragma once

namespace faltung {

/// What lies in the padding. Each is as in PyTorch's `pad`.
enum class PaddingMode : unsigned char { zeros, reflect, replicate, circular };

/// Time is the first spatial axis.
enum class JoinAxis : unsigned char { channels, time };

/// Each divides the channels of a pixel: `layer` their distances from their mean by
/// sqrt(variance + epsilon), `rms` by sqrt(mean square + epsilon), and `l2` by max(length,
/// epsilon).
enum class NormKind : unsigned char { none, layer, rms, l2 };

// In the order of the enumerations.
inline constexpr const char* padding_mode_names[] = {"zeros", "reflect", "replicate", "circular"};
inline constexpr const char* join_axis_names[] = {"channels", "time"};
inline constexpr const char* norm_names[] = {"none", "layer", "rms", "l2"};

inline constexpr double default_epsilon = 1e-5;

/// A norm over the channels of each pixel. Its results are multiplied by `factor`.
struct PixelNorm {
  static constexpr int most_channels = 8192;

  NormKind kind = NormKind::none;
  double epsilon = default_epsilon;
  double factor = 1;

  bool operator==(const PixelNorm&) const = default;
};

}  // namespace faltung
