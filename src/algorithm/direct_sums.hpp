// The sums behind the "simple" algorithm of every device: one output at a time, straight from the
// definition, in float64. GPU kernels include this too, so it uses no library.
#pragma once

#include "algorithm/fold_geometry.hpp"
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

/// The image of a pass that has at most an input activation. `activate` maps a double.
template <class Element, class Activate>
struct PlainImage {
  static PaddingMode padding_mode() { return PaddingMode::zeros; }
  double operator()(const Position& at) const { return activate(data[offset_of(at, strides)]); }

  const Element* data;
  Strides strides;
  Activate activate;
};

/// What a block's image is made of.
struct ImageSources {
  const void* first = nullptr;
  const void* second = nullptr;
  Strides strides;
  Gathering gathering;
  Coefficients scale;
  Coefficients shift;
};

/// A coefficient of a problem, which is in f32 or in its elements' type.
template <class Element>
double coefficient_at(const Coefficients& of, const Position& at, double fallback) {
  const Index offset = at.outer * of.image_stride + at.channel * of.channel_stride;
  if (of.type == StoredAs::absent) return fallback;
  if (of.type == StoredAs::f32) return static_cast<const float*>(of.data)[offset];
  return static_cast<const Element*>(of.data)[offset];
}

/// The image of any block.
template <class Element, class Activate>
struct GatheredImage {
  PaddingMode padding_mode() const { return sources.gathering.padding_mode; }

  double operator()(Position at) const {
    const Gathering& gathering = sources.gathering;
    const double scale = coefficient_at<Element>(sources.scale, at, 1);
    const double shift = coefficient_at<Element>(sources.shift, at, 0);
    for (int axis = 0; axis < 3; ++axis) {
      if (gathering.upsample[axis] > 1) at.space[axis] /= gathering.upsample[axis];
    }
    const int axis = gathering.join_axis;
    Index& joined = axis == no_join || axis == channel_join ? at.channel : at.space[axis];
    const bool is_second = axis != no_join && joined >= gathering.first_size;
    if (is_second) joined -= gathering.first_size;
    const auto* data = static_cast<const Element*>(is_second ? sources.second : sources.first);
    const double value = data[offset_of(at, is_second ? gathering.second : sources.strides)];
    return activate(value * scale + shift);
  }

  const ImageSources& sources;
  Activate activate;
};

/// Where a tap reads the image, for output `at` of a forward or backward-data pass; -1 for nowhere.
template <bool Backward>
Index source_of(const SpatialAxis& axis, PaddingMode mode, Index at, Index tap) {
  if constexpr (Backward) {
    const Index scaled = at + axis.pad - tap * axis.dilation;
    const Index source = axis.stride == 1 ? scaled : scaled / axis.stride;
    return scaled >= 0 && source * axis.stride == scaled && source < axis.out ? source : -1;
  } else {
    const Index source =
        padded_source(mode, at * axis.stride + tap * axis.dilation - axis.pad, axis.in);
    return source >= 0 && source < axis.in ? source : -1;
  }
}

/// One element of y from x, or with `Backward` one of dx from dy.
template <bool Backward, class Image, class Element>
double image_sum(const Geometry& g, const Image& image, const Element* w, const Position& at) {
  const PaddingMode mode = image.padding_mode();
  const Index summed = Backward ? g.out_channels : g.in_channels;
  const Index kept = Backward ? g.in_channels : g.out_channels;
  const Index first = at.channel / kept * summed;
  const Index w_step = Backward ? g.w.outer : g.w.channel;
  const Index w_start = g.w_origin + (Backward ? first * g.w.outer + at.channel % kept * g.w.channel
                                               : at.channel * g.w.outer);
  ChainedSum sum;
  for (Index kd = 0; kd < g.axes[0].taps; ++kd) {
    const Index d = source_of<Backward>(g.axes[0], mode, at.space[0], kd);
    for (Index kh = 0; d >= 0 && kh < g.axes[1].taps; ++kh) {
      const Index h = source_of<Backward>(g.axes[1], mode, at.space[1], kh);
      for (Index kw = 0; h >= 0 && kw < g.axes[2].taps; ++kw) {
        const Index column = source_of<Backward>(g.axes[2], mode, at.space[2], kw);
        if (column < 0) continue;
        const Index tap = w_start + offset_of({0, 0, {kd, kh, kw}}, g.w);
        for (Index channel = 0; channel < summed; ++channel) {
          sum += image({at.outer, first + channel, {d, h, column}}) *
                 static_cast<double>(w[tap + channel * w_step]);
        }
      }
    }
  }
  return sum.value();
}

/// A share of one element of dw: of each row of dy, the columns `lane`, `lane + lanes`, ... for the
/// rows `row`, `row + row_step`, ... With a null x it is a share of db, for channel `at.outer`.
template <class Image, class Element>
double filter_sum(const Geometry& g, const Image* x, const Element* dy, const Position& at,
                  Index row = 0, Index row_step = 1, Index lane = 0, Index lanes = 1) {
  const PaddingMode mode = x == nullptr ? PaddingMode::zeros : x->padding_mode();
  const Index x_channel = at.outer / g.out_channels * g.in_channels + at.channel;
  ChainedSum sum;
  for (; row < g.batch * g.axes[0].out * g.axes[1].out; row += row_step) {
    Position in_dy = position_of(row, 1, {g.axes[0].out, g.axes[1].out, 1}, false);
    in_dy.channel = at.outer;
    const Index d = source_of<false>(g.axes[0], mode, in_dy.space[0], at.space[0]);
    const Index h = source_of<false>(g.axes[1], mode, in_dy.space[1], at.space[1]);
    if (x != nullptr && (d < 0 || h < 0)) continue;
    const Index dy_row = offset_of(in_dy, g.y);
    for (Index column = lane; column < g.axes[2].out; column += lanes) {
      const auto gradient = static_cast<double>(dy[dy_row + column * g.y.space[2]]);
      if (x == nullptr) {
        sum += gradient;
      } else if (const Index source = source_of<false>(g.axes[2], mode, column, at.space[2]);
                 source >= 0) {
        sum += gradient * (*x)({in_dy.outer, x_channel, {d, h, source}});
      }
    }
  }
  return sum.value();
}

/// The operands that a block's epilogue has besides the bias.
struct EpilogueSources {
  Coefficients scale;
  const void* addend = nullptr;
  Strides addend_strides;
  double gamma = 1;

  /// What the activation's argument has, besides the old output and the bias.
  template <class Element>
  double applied_to(double sum, const Position& at) const {
    sum *= coefficient_at<Element>(scale, at, 1);
    if (addend == nullptr) return sum;
    return sum + gamma * static_cast<const Element*>(addend)[offset_of(at, addend_strides)];
  }
};

/// They are planned without addresses, and get those of each run.
struct BlockSources {
  /// From a run's Tensors.
  template <class Addresses>
  BlockSources at(const Addresses& tensors) const {
    BlockSources sources = *this;
    sources.image.first = reads_dy ? tensors.dy : tensors.x;
    sources.image.second = tensors.x2;
    sources.image.scale.data = tensors.input_scale;
    sources.image.shift.data = tensors.input_shift;
    sources.epilogue.scale.data = tensors.scale;
    if (has_addend) sources.epilogue.addend = tensors.addend;
    return sources;
  }

  ImageSources image;
  EpilogueSources epilogue;
  bool has_addend = false;
  bool reads_dy = false;
};

BlockSources block_sources_of(const Problem& problem);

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
