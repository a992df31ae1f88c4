// The sums behind the "simple" algorithm of every device: one output at a time, straight from the
// definition, in float64. GPU kernels include this too, so it uses no library.
#pragma once

#include "problem/geometry.hpp"

namespace faltung {

/// The indices of one element. `outer` is the batch of an image and the output channel of a filter.
struct Position {
  Index outer = 0;
  Index channel = 0;
  Index space[3] = {};
};

inline Index offset_of(const Position& at, const Strides& strides) {
  return at.outer * strides.outer + at.channel * strides.channel + at.space[0] * strides.space[0] +
         at.space[1] * strides.space[1] + at.space[2] * strides.space[2];
}

/// The element that comes `number`th in a packed tensor.
inline Position position_of(Index number, Index channels, const Index (&space)[3],
                            bool channels_last) {
  Position at;
  if (channels_last) {
    at.channel = number % channels;
    number /= channels;
  }
  for (int axis = 2; axis >= 0; --axis) {
    at.space[axis] = number % space[axis];
    number /= space[axis];
  }
  if (!channels_last) {
    at.channel = number % channels;
    number /= channels;
  }
  at.outer = number;
  return at;
}

/// Equal terms all round one way, so in one long chain even float64 would leave its bound.
class ChainedSum {
 public:
  void operator+=(double term) {
    chain_ += term;
    if (++terms_ % 4096 != 0) return;
    total_ += chain_;
    chain_ = 0;
  }

  double value() const { return total_ + chain_; }

 private:
  double total_ = 0;
  double chain_ = 0;
  unsigned terms_ = 0;
};

/// Where a tap reads the image, for output `at` of a forward or backward-data pass; -1 for nowhere.
template <bool Backward>
Index source_of(const SpatialAxis& axis, Index at, Index tap) {
  if constexpr (Backward) {
    const Index scaled = at + axis.pad - tap * axis.dilation;
    const Index source = axis.stride == 1 ? scaled : scaled / axis.stride;
    return scaled >= 0 && source * axis.stride == scaled && source < axis.out ? source : -1;
  } else {
    const Index source = at * axis.stride + tap * axis.dilation - axis.pad;
    return source >= 0 && source < axis.in ? source : -1;
  }
}

/// One element of y from x, or with `Backward` one of dx from dy. `prologue` maps the elements of
/// the image.
template <bool Backward, class Element, class Prologue>
double image_sum(const Geometry& g, const Element* image, const Element* w, const Position& at,
                 const Prologue& prologue) {
  const Strides& strides = Backward ? g.y : g.x;
  const Index summed = Backward ? g.out_channels : g.in_channels;
  const Index kept = Backward ? g.in_channels : g.out_channels;
  const Index first = at.channel / kept * summed;
  const Index w_step = Backward ? g.w.outer : g.w.channel;
  const Index image_start = at.outer * strides.outer + first * strides.channel;
  const Index w_start = g.w_origin + (Backward ? first * g.w.outer + at.channel % kept * g.w.channel
                                               : at.channel * g.w.outer);
  ChainedSum sum;
  for (Index kd = 0; kd < g.axes[0].taps; ++kd) {
    const Index d = source_of<Backward>(g.axes[0], at.space[0], kd);
    for (Index kh = 0; d >= 0 && kh < g.axes[1].taps; ++kh) {
      const Index h = source_of<Backward>(g.axes[1], at.space[1], kh);
      for (Index kw = 0; h >= 0 && kw < g.axes[2].taps; ++kw) {
        const Index column = source_of<Backward>(g.axes[2], at.space[2], kw);
        if (column < 0) continue;
        const Index pixel = image_start + offset_of({0, 0, {d, h, column}}, strides);
        const Index tap = w_start + offset_of({0, 0, {kd, kh, kw}}, g.w);
        for (Index channel = 0; channel < summed; ++channel) {
          sum += static_cast<double>(prologue(image[pixel + channel * strides.channel])) *
                 static_cast<double>(w[tap + channel * w_step]);
        }
      }
    }
  }
  return sum.value();
}

/// A share of one element of dw: of each row of dy, the columns `lane`, `lane + lanes`, ... for the
/// rows `row`, `row + row_step`, ... With a null x it is a share of db, for channel `at.outer`.
template <class Element, class Prologue>
double filter_sum(const Geometry& g, const Element* x, const Element* dy, const Position& at,
                  const Prologue& prologue, Index row = 0, Index row_step = 1, Index lane = 0,
                  Index lanes = 1) {
  const Index x_channel = at.outer / g.out_channels * g.in_channels + at.channel;
  ChainedSum sum;
  for (; row < g.batch * g.axes[0].out * g.axes[1].out; row += row_step) {
    Position in_dy = position_of(row, 1, {g.axes[0].out, g.axes[1].out, 1}, false);
    in_dy.channel = at.outer;
    const Index d = source_of<false>(g.axes[0], in_dy.space[0], at.space[0]);
    const Index h = source_of<false>(g.axes[1], in_dy.space[1], at.space[1]);
    if (x != nullptr && (d < 0 || h < 0)) continue;
    const Index dy_row = offset_of(in_dy, g.y);
    const Index x_row = offset_of({in_dy.outer, x_channel, {d, h, 0}}, g.x);
    for (Index column = lane; column < g.axes[2].out; column += lanes) {
      const auto gradient = static_cast<double>(dy[dy_row + column * g.y.space[2]]);
      if (x == nullptr) {
        sum += gradient;
      } else if (const Index source = source_of<false>(g.axes[2], column, at.space[2]);
                 source >= 0) {
        sum += gradient * static_cast<double>(prologue(x[x_row + source * g.x.space[2]]));
      }
    }
  }
  return sum.value();
}

/// How to walk a pass's output, one element after another.
struct OutputWalk {
  Index count = 0;
  Index channels = 1;
  Index space[3] = {1, 1, 1};
  bool channels_last = false;
  Strides strides;
  Index origin = 0;
};

OutputWalk output_walk_of(const Problem& problem);

}  // namespace faltung
