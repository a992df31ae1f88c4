// Direct depthwise convolution, channels last. A thread owns a few neighbouring channels of a tile
// of outputs and keeps their sums in registers; each input is loaded once for all taps and outputs
// that it meets. Neighbouring threads take neighbouring channels, so loads coalesce, and the L1
// cache serves the overlap of tiles without shared memory.
//
// Backward-data is the same computation on dy with Upsample - 1 zeros between its elements and the
// filter reversed. Which products meet those zeros is known at compile time, so none is computed.
#pragma once

#include "cuda/kernels/arguments.hpp"
#include "cuda/kernels/element.cuh"

namespace faltung::cuda {

/// The taps run in blocks: unrolled within a block, in a loop over the blocks.
template <int Stride, int Upsample, int Dilation, int Taps, int Block, int Tile>
struct AxisShape {
  static constexpr int stride = Stride;
  static constexpr int upsample = Upsample;
  static constexpr int dilation = Dilation;
  static constexpr int taps = Taps;
  static constexpr int block = Block;
  static constexpr int tile = Tile;
  /// The inputs under one tile and one block.
  static constexpr int inputs = ((Tile - 1) * Stride + (Block - 1) * Dilation) / Upsample + 1;

  /// The tap of a block at which `input` meets `output` of the tile, or -1.
  static constexpr int tap_for(int input, int output) {
    const int distance = input * Upsample - output * Stride;
    const bool meets = distance >= 0 && distance % Dilation == 0 && distance / Dilation < Block;
    return meets ? distance / Dilation : -1;
  }

  /// Finds the first input under a block, or returns false if the block meets only zeros. The host
  /// places tiles so that they start on an input, unless tile and block are both 1.
  static bool locate(const DepthwiseAxisArguments& axis, int output, int tap, int& input) {
    const int position = output * Stride + tap * Dilation - axis.pad;
    input = position / Upsample;
    return position % Upsample == 0 && input + inputs > 0 && input < axis.in;
  }
};

inline bool is_inside(int index, int size) { return unsigned(index) < unsigned(size); }

template <class Element, int Channels, class Height, class Width, int TapStride>
struct DepthwiseTile {
  using Real = ComputeType<Element>;
  using Values = Vector<Element, Channels>;
  using Weights = Vector<Real, Channels>;

  /// `in` and `filter` point at the block's first input and first tap.
  __forceinline__ void add_block(const DepthwiseArguments& arguments, const Element* in, int top,
                                 int left, const Real* filter) {
    const auto column_stride = static_cast<int>(arguments.in_strides.space[2]);
#pragma unroll
    for (int row = 0; row < Height::inputs; ++row) {
      const Element* line = in + row * arguments.in_strides.space[1];
      const bool row_is_inside = is_inside(top + row, arguments.axes[1].in);
      Values inputs[Width::inputs];
#pragma unroll
      for (int column = 0; column < Width::inputs; ++column) {
        inputs[column] =
            Values::load(line + Index{column} * column_stride,
                         row_is_inside && is_inside(left + column, arguments.axes[2].in));
      }
#pragma unroll
      for (int out_row = 0; out_row < Height::tile; ++out_row) {
        const int tap_row = Height::tap_for(row, out_row);
        if (tap_row >= 0)
          add_row(inputs, filter + tap_row * Width::taps * TapStride, sums[out_row]);
      }
    }
  }

  static __forceinline__ void add_row(const Values (&inputs)[Width::inputs], const Real* filter,
                                      Weights (&row_sums)[Width::tile]) {
#pragma unroll
    for (int tap = 0; tap < Width::block; ++tap) {
      // The compiler loads each weight once, and keeps it for the rows below that need it.
      const auto weights = Weights::load(filter + tap * TapStride);
#pragma unroll
      for (int column = 0; column < Width::tile; ++column) {
        const int position = column * Width::stride + tap * Width::dilation;
        if (position % Width::upsample != 0) continue;
#pragma unroll
        for (int c = 0; c < Channels; ++c) {
          row_sums[column].at[c] += inputs[position / Width::upsample].at[c] * weights.at[c];
        }
      }
    }
  }

  /// `out` points at the tile's first output.
  template <bool HasBeta, Epilogue::Function Activation>
  __forceinline__ void store(const DepthwiseArguments& arguments, Element* out, int top, int left,
                             int channel) const {
    const auto* biases = static_cast<const Element*>(arguments.bias);
    Real bias[Channels] = {};
#pragma unroll
    for (int c = 0; c < Channels; ++c) {
      if (biases != nullptr) bias[c] = biases[(channel + c) * arguments.bias_stride];
    }
    const auto alpha = Real(arguments.epilogue.alpha);
    const auto beta = Real(arguments.epilogue.beta);
    const auto column_stride = static_cast<int>(arguments.out_strides.space[2]);
#pragma unroll
    for (int row = 0; row < Height::tile; ++row) {
      const bool row_is_inside = is_inside(top + row, arguments.axes[1].out);
#pragma unroll
      for (int column = 0; column < Width::tile; ++column) {
        const bool present = row_is_inside && is_inside(left + column, arguments.axes[2].out);
        Element* to = out + row * arguments.out_strides.space[1] + Index{column} * column_stride;
        Values result = Values::load(to, HasBeta && present);
#pragma unroll
        for (int c = 0; c < Channels; ++c) {
          const Real addend = HasBeta ? beta * result.at[c] + bias[c] : bias[c];
          result.at[c] = activate(Activation, alpha * sums[row][column].at[c] + addend);
        }
        if (present) result.store(to);
      }
    }
  }

  Weights sums[Height::tile][Width::tile] = {};
};

/// A thread's share of a dense filter is one run of memory. This sorts it by tap, in registers.
template <int Channels, int Taps, bool IsReversed, class Element>
__forceinline__ void gather_weights(const Element* run, ComputeType<Element>* by_tap) {
#pragma unroll
  for (int first = 0; first < Taps * Channels; first += Channels) {
    const auto values = Vector<Element, Channels>::load(run + first);
#pragma unroll
    for (int c = 0; c < Channels; ++c) {
      const int tap = (first + c) % Taps;
      by_tap[(IsReversed ? Taps - 1 - tap : tap) * Channels + (first + c) / Taps] = values.at[c];
    }
  }
}

template <class Element, int Channels, class Depth, class Height, class Width, bool HasBeta,
          int Activation, int Source>
void depthwise(const DepthwiseArguments& arguments) {
  static_assert(Depth::tile == 1 && Depth::block == 1);
  constexpr auto source = static_cast<DepthwiseWeights>(Source);
  constexpr bool is_packed = source == DepthwiseWeights::packed;
  constexpr int tap_stride = is_packed ? vectors_per_filter_group * Channels : Channels;
  using Real = ComputeType<Element>;
  unsigned rest = blockIdx.x * blockDim.x + threadIdx.x;
  if (rest >= arguments.threads) return;
  const auto take = [&](unsigned count) {
    const unsigned digit = rest % count;
    rest /= count;
    return static_cast<int>(digit);
  };
  const auto& [depth, height, width] = arguments.axes;
  const int vector = take(arguments.channel_vectors);
  const int out_left = width.first + take(width.tiles) * Width::tile;
  const int out_top = height.first + take(height.tiles) * Height::tile;
  const int out_plane = take(depth.tiles);
  const int channel = vector * Channels;
  const auto offset = [&](const Strides& strides, int plane, int top, int left) {
    return rest * strides.outer + channel + plane * strides.space[0] + top * strides.space[1] +
           left * strides.space[2];
  };

  constexpr int taps = Depth::taps * Height::taps * Width::taps;
  alignas(Words<Real, Channels>) Real gathered[is_packed ? 1 : taps * Channels];
  const Real* filter = gathered;
  if constexpr (is_packed) {
    filter = static_cast<const Real*>(arguments.filter) +
             (vector / vectors_per_filter_group * taps * tap_stride +
              vector % vectors_per_filter_group * Channels);
  } else {
    gather_weights<Channels, taps, source == DepthwiseWeights::in_place_reversed>(
        static_cast<const Element*>(arguments.filter) + channel * taps, gathered);
  }
  DepthwiseTile<Element, Channels, Height, Width, tap_stride> tile;
  int plane = 0;
  int top = 0;
  int left = 0;
#pragma unroll 1
  for (int kd = 0; kd < Depth::taps; ++kd) {
    if (!Depth::locate(depth, out_plane, kd, plane)) continue;
#pragma unroll 1
    for (int kh = 0; kh < Height::taps; kh += Height::block) {
      if (!Height::locate(height, out_top, kh, top)) continue;
#pragma unroll 1
      for (int kw = 0; kw < Width::taps; kw += Width::block) {
        if (!Width::locate(width, out_left, kw, left)) continue;
        tile.add_block(arguments,
                       static_cast<const Element*>(arguments.in) +
                           offset(arguments.in_strides, plane, top, left),
                       top, left,
                       filter + ((kd * Height::taps + kh) * Width::taps + kw) * tap_stride);
      }
    }
  }
  tile.template store<HasBeta, static_cast<Epilogue::Function>(Activation)>(
      arguments,
      static_cast<Element*>(arguments.out) +
          offset(arguments.out_strides, out_plane, out_top, out_left),
      out_top, out_left, channel);
}

/// Brings a filter of any strides into the order that `depthwise` reads, a thread for each weight.
template <class Element>
void depthwise_filter(const DepthwiseFilterArguments& arguments) {
  const int number = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  const int channel = number % arguments.channels;
  const int tap = number / arguments.channels;
  const auto& [depth, height, width] = arguments.taps;
  if (tap >= depth * height * width) return;
  const Position at{channel, 0, {tap / width / height, tap / width % height, tap % width}};
  const int group_size = vectors_per_filter_group * arguments.vector;
  static_cast<ComputeType<Element>*>(
      arguments.packed)[(channel / group_size * depth * height * width + tap) * group_size +
                        channel % group_size] =
      static_cast<const Element*>(arguments.w)[arguments.origin + offset_of(at, arguments.strides)];
}

}  // namespace faltung::cuda
