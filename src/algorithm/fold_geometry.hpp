// Filters and coefficients as the streaming kernels of both devices want them. GPU kernels take
// these structs as arguments, so this header uses no library.
#pragma once

#include "problem/geometry.hpp"

namespace faltung {

/// A DType, for code that cannot include it.
enum class StoredAs : unsigned char { absent, f32, f16, bf16 };

/// A scale or a shift.
struct Coefficients {
  const void* data = nullptr;
  Index image_stride = 0;
  Index channel_stride = 0;
  StoredAs type = StoredAs::absent;
};

struct FoldTerm {
  const void* values = nullptr;
  float number = 0;
  StoredAs type = StoredAs::absent;
  /// 0 or 1.
  unsigned char stride = 0;
  /// A ChannelTerm::Kind.
  unsigned char kind = 0;
};

/// What some terms do to a channel's sums together.
struct ChannelMap {
  /// For a term that divides by a root, `operand` is the root.
  constexpr void append(const FoldTerm& term, double operand) {
    if (term.kind < 2) {
      shift += term.kind == 0 ? operand : -operand;
    } else {
      const double factor = term.kind == 2 ? operand : 1 / operand;
      scale *= factor;
      // A scale that is not finite must not make a bias of 0 into NaN.
      if (shift != 0) shift *= factor;
    }
  }
  static constexpr bool takes_root(const FoldTerm& term) { return term.kind == 4; }

  double scale = 1;
  double shift = 0;
};

/// By the roles of a filter's axes, whichever come first.
struct FoldStrides {
  int group = 0;
  int output = 0;
  int input = 0;
  int taps[3] = {};
};

struct FoldGeometry {
  struct Taps {
    int first;
    int end;
  };

  /// Those of the given filter that add up to `tap` of the folded one.
  constexpr Taps sources_of(int axis, int tap) const {
    if (is_upsampled == 0) return {tap, tap + 1};
    const int first = taps[axis] - 1 - tap;
    const int end = first + upsample[axis];
    return {first < 0 ? 0 : first, end < taps[axis] ? end : taps[axis]};
  }
  constexpr int folded_taps(int axis) const { return taps[axis] + upsample[axis] - 1; }

  int channels = 0;
  /// Of a group.
  int outputs = 0;
  int inputs = 0;
  int taps[3] = {1, 1, 1};
  int upsample[3] = {1, 1, 1};
  int is_upsampled = 0;
  int leaves_filter = 0;
  int has_wide_bias = 0;
  FoldStrides from;
  FoldStrides to;
};

}  // namespace faltung
