// Direct convolution for groups of one or a few channels: forward and backward-data. A thread owns
// a tile of outputs and keeps their sums in registers; each input is loaded once for all taps and
// outputs that it meets. Neighbouring threads take what is contiguous in memory, channels or
// columns, and the L1 cache serves the overlap of tiles without shared memory.
#pragma once

#include "cuda/algorithms/depthwise/row.cuh"
#include "cuda/device/activation_gradient.cuh"
#include "cuda/device/partials.cuh"
#include "cuda/device/run_sums.cuh"

namespace faltung::cuda {

template <class Element, DepthwiseShape Shape>
struct DepthwiseTile {
  static constexpr int channels = Shape.out.channels;
  static constexpr int rows = Shape.axes[1].tile;
  static constexpr int columns = Shape.axes[2].tile;
  using Real = ComputeType<Element>;
  using Inputs = Row<Element, Shape.in, Shape.axes[2].first_input(), Shape.axes[2].inputs()>;
  using Outputs = Row<Element, Shape.out, 0, columns>;
  using Saved = SavedRun<Element, Shape.epilogue_kind, channels>;

  /// `weights_at(tap)` counts from the block's first tap.
  template <class WeightsAt>
  __forceinline__ void add_block(const Image& in, const Place& corner,
                                 const RowPrologue<Element, Shape>& prologue,
                                 const WeightsAt& weights_at) {
    constexpr Window height = Shape.axes[1];
    constexpr Window width = Shape.axes[2];
    const Element* first = address_of<Element>(in, corner);
#pragma unroll
    for (int row = height.first_input(); row < height.inputs(); ++row) {
      auto inputs = load_row<Inputs>(in, first, corner, row);
      prologue.apply(inputs, in, corner.space[2], is_inside(corner.space[1] + row, in.space[1]));
#pragma unroll
      for (int out_row = 0; out_row < rows; ++out_row) {
        const int tap_row = height.tap_for(row, out_row);
        if (tap_row < 0) continue;
#pragma unroll
        for (int tap = 0; tap < width.block; ++tap) {
          // The compiler loads each weight once, and keeps it for the rows below that need it.
          add_tap(inputs, weights_at(tap_row * width.taps + tap), tap, sums[out_row]);
        }
      }
    }
  }

  template <class Weights>
  static __forceinline__ void add_tap(const Inputs& inputs, const Weights& weights, int tap,
                                      Outputs& row_sums) {
    constexpr Window width = Shape.axes[2];
#pragma unroll
    for (int column = 0; column < columns; ++column) {
      const int position = width.position(column, tap);
      if (position % width.upsample != 0) continue;
#pragma unroll
      for (int c = 0; c < channels; ++c)
        row_sums.at[column].at[c] += inputs.at[position / width.upsample].at[c] * weights.at[c];
    }
  }

  /// Moves the sums into `totals`, but for what that would round away, as in Kahan's summation.
  __forceinline__ void set_aside(DepthwiseTile& totals) {
#pragma unroll
    for (int i = 0; i < rows * columns * channels; ++i) {
      Real& sum = sums[i / channels / columns].at[i / channels % columns].at[i % channels];
      Real& total = totals.sums[i / channels / columns].at[i / channels % columns].at[i % channels];
      const Real next = total + sum;
      sum = is_finite(next) ? total - next + sum : 0;
      total = next;
    }
  }

  /// Ends the chain of additions once it is long enough.
  __forceinline__ void count_block(int& blocks, DepthwiseTile& totals) {
    constexpr int most_blocks = Shape.blocks_per_chain;
    if (most_blocks == 0 || ++blocks != most_blocks) return;
    set_aside(totals);
    blocks = 0;
  }

  __forceinline__ void store(const SweepArguments& arguments, const Place& corner,
                             PivotedSums<channels>& moments) const {
    const Image& out = arguments.out;
    const EpilogueOp<Element, Shape.epilogue_kind> epilogue_op(arguments);
    ChannelTerms<Real> terms[channels];
#pragma unroll
    for (int c = 0; c < channels; ++c) terms[c] = epilogue_op.terms_of(corner.channel + c);
    auto* first = address_of<Element>(out, corner);
    // No load could pass the stores below.
    Saved saved[rows][columns];
#pragma unroll
    for (int i = 0; i < rows * columns; ++i) {
      const bool present = corner.space[1] + i / columns < out.space[1] &&
                           corner.space[2] + i % columns < out.space[2];
      saved[i / columns][i % columns] =
          Saved::load(arguments.block.saved,
                      down(out, first, i / columns) + i % columns * Outputs::stride, present);
    }
    const auto norm =
        SavedNorm<channels>::load(arguments.block.saved, corner.image, corner.channel);
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      Outputs results{};
      if constexpr (Shape.epilogue_kind.has_beta != 0)
        results = load_row<Outputs>(out, first + arguments.old_offset, corner, row);
#pragma unroll
      for (int i = 0; i < columns * channels; ++i) {
        Real& result = results.at[i / channels].at[i % channels];
        result =
            epilogue_op(sums[row].at[i / channels].at[i % channels], result, terms[i % channels]);
      }
      const bool has_row = corner.space[1] + row < out.space[1];
      if constexpr (Shape.epilogue_kind.finishes_tiles()) {
        finish_row(results, saved[row], norm, epilogue_op.slope(), down(out, first, row),
                   has_row ? out.space[2] - corner.space[2] : 0, moments);
      } else {
        results.template store<Shape.epilogue_kind.activation>(
            out, down(out, first, row), corner.space[2], has_row, epilogue_op.slope());
      }
    }
  }

  /// With an activation's gradient or sums. The channels come last then, and `left` columns exist.
  static __forceinline__ void finish_row(const Outputs& results, const Saved* saved_row,
                                         const SavedNorm<channels>& norm, float slope,
                                         Element* line, int left, PivotedSums<channels>& moments) {
    using Values = Vector<Element, channels>;
    constexpr EpilogueKind kind = Shape.epilogue_kind;
#pragma unroll
    for (int column = 0; column < columns; ++column) {
      Element* const to = line + column * Outputs::stride;
      const Saved& saved = saved_row[column];
      const auto bits = kind.saved_tensors != 0
                            ? saved.gradient_bits(results.at[column], norm, slope)
                            : activated_bits<kind.activation>(results.at[column], slope);
      store_global<Values::bytes>(to, bits, column < left);
      if (kind.has_moments == 0 || column >= left) continue;
      if constexpr (kind.has_statistics()) {
        moments.add_to_statistics(Values::of(bits));
      } else {
        moments.add(Values::of(bits), saved.distances(norm));
      }
    }
  }

  Outputs sums[rows] = {};
};

/// Where a thread finds the weights of its channels. Taps count on through the input channels.
template <class Element, DepthwiseShape Shape>
class DepthwiseWeights {
  static constexpr int channels = Shape.out.channels;
  static constexpr int taps = Shape.taps();
  static constexpr int fan_in = Shape.in.fan_in;
  static constexpr int fan_out = Shape.in.fan_out;
  static constexpr int tap_step = Shape.tap_step;
  static constexpr bool is_packed = Shape.is_in_place == 0;
  static constexpr bool is_gathered = !is_packed && channels > 1;
  static constexpr int packed_step = vectors_per_filter_group * channels;
  using Real = ComputeType<Element>;

 public:
  __forceinline__ DepthwiseWeights(const Filter& filter, unsigned vector) : filter_(filter) {
    if constexpr (is_packed) {
      packed_ = once_written<Real>(filter.data) +
                vector / vectors_per_filter_group * (fan_in * taps * packed_step) +
                vector % vectors_per_filter_group * channels;
    } else if constexpr (is_gathered) {
      gather(static_cast<const Element*>(filter.data) + vector * (channels * taps));
    } else {
      first_ = filter.origin + vector / fan_out * filter.group_stride +
               vector % fan_out * filter.strides.outer;
    }
  }

  __forceinline__ auto at(int in, int first_tap, int tap) const {
    if constexpr (is_packed) {
      const Real* block = packed_ + (in * taps + first_tap) * packed_step;
      return Vector<Real, channels>::load(block + tap * packed_step);
    } else if constexpr (is_gathered) {
      return gathered_[tap];
    } else {
      const Element* block = static_cast<const Element*>(filter_.data) + first_ +
                             in * filter_.strides.channel + first_tap * tap_step;
      return Vector<Element, 1>::load(block + tap * tap_step);
    }
  }

 private:
  // A thread's part of a dense filter is one run of memory. This sorts it by tap, in registers.
  __forceinline__ void gather(const Element* run) {
#pragma unroll
    for (int first = 0; first < taps * channels; first += channels) {
      const auto values = Vector<Element, channels>::load(run + first);
#pragma unroll
      for (int c = 0; c < channels; ++c) {
        const int tap = (first + c) % taps;
        gathered_[tap_step < 0 ? taps - 1 - tap : tap].at[(first + c) / taps] = values.at[c];
      }
    }
  }

  const Filter& filter_;
  const Real* packed_ = nullptr;
  Index first_ = 0;
  Vector<Element, channels> gathered_[is_gathered ? taps : 1];
};

/// Computes and stores a thread's tile.
template <class Element, DepthwiseShape Shape>
__forceinline__ void sweep_depthwise_tile(const SweepArguments& arguments, const Place& out,
                                          const DepthwiseWeights<Element, Shape>& weights,
                                          PivotedSums<Shape.out.channels>& moments) {
  constexpr DepthwiseShape shape = Shape;
  constexpr Window depth = Shape.axes[0];
  constexpr Window height = Shape.axes[1];
  constexpr Window width = Shape.axes[2];
  const Tiling& tiling = arguments.tiling;
  const Image& image = arguments.in;
  const RowPrologue<Element, Shape> prologue(arguments.prologue, out);
  DepthwiseTile<Element, Shape> tile;
  DepthwiseTile<Element, Shape> totals;
  int blocks = 0;
  Place in{out.image};
  const auto finds = [&]<int Axis>(int tap) {
    const bool meets = locate<Shape.axes[Axis]>(out.space[Axis], tap, tiling.pad[Axis],
                                                image.space[Axis], in.space[Axis]);
    // Rows and columns are tested one by one anyway, so a lone block needs no test of its own.
    constexpr Window window = Shape.axes[Axis];
    return meets || (Axis > 0 && window.block == window.taps && window.tile % window.upsample == 0);
  };
#pragma unroll 1
  for (int i = 0; i < shape.in.fan_in; ++i) {
    in.channel = static_cast<int>(unsigned(out.channel) / shape.in.fan_out) * shape.in.fan_in + i;
#pragma unroll 1
    for (int kd = 0; kd < depth.taps; ++kd) {
      if (!finds.template operator()<0>(kd)) continue;
#pragma unroll 1
      for (int kh = 0; kh < height.taps; kh += height.block) {
        if (!finds.template operator()<1>(kh)) continue;
#pragma unroll 1
        for (int kw = 0; kw < width.taps; kw += width.block) {
          if (!finds.template operator()<2>(kw)) continue;
          const int first = (kd * height.taps + kh) * width.taps + kw;
          tile.add_block(image, in, prologue, [&](int tap) { return weights.at(i, first, tap); });
          tile.count_block(blocks, totals);
        }
      }
    }
  }
  if constexpr (shape.blocks_per_chain > 0) totals.set_aside(tile);
  tile.store(arguments, out, moments);
}

/// A thread takes several tiles of the same channels, and the block leaves their moments.
template <class Element, DepthwiseShape Shape>
__forceinline__ void sweep_and_sum(const SweepArguments& arguments) {
  constexpr int channels = Shape.out.channels;
  const SummingWalk& walk = arguments.walk;
  const auto lanes = static_cast<int>(walk.lanes.value);
  const unsigned workers = depthwise_threads / lanes;
  unsigned part = blockIdx.x;
  const int first_vector = take(part, arguments.tiling.channels) * lanes;
  const int slice = take(part, walk.slices);
  unsigned worker = threadIdx.x;
  const int vector = first_vector + take(worker, walk.lanes);
  PivotedSums<channels> moments;
  if (worker < workers && vector * channels < arguments.out.channels) {
    const DepthwiseWeights<Element, Shape> weights(arguments.filter, vector);
    unsigned tile = slice * walk.rounds * workers + worker;
#pragma unroll 1
    for (int left = walk.rounds; left > 0 && tile < walk.tiles; --left, tile += workers) {
      unsigned rest = part * walk.tiles + tile;
      Place out = take_space<Shape>(rest, arguments.tiling);
      out.image = static_cast<int>(rest);
      out.channel = vector * channels;
      sweep_depthwise_tile<Element, Shape>(arguments, out, weights, moments);
    }
  }
  double sums[2 * channels];
#pragma unroll
  for (int c = 0; c < channels; ++c) {
    sums[2 * c] = moments.moments(c).sum;
    sums[2 * c + 1] = moments.moments(c).squares;
  }
  add_over_workers<depthwise_threads, false>(sums, lanes, [&](int lane, int index, double total) {
    const int channel = (first_vector + lane) * channels + index / 2;
    if (channel >= arguments.out.channels) return;
    Moments& own = arguments.block.moments.at(part, channel, slice);
    (index % 2 == 0 ? own.sum : own.squares) = total;
  });
}

template <class Element, DepthwiseShape Shape>
void depthwise(const SweepArguments& arguments) {
  constexpr DepthwiseShape shape = Shape;
  if (is_closed(arguments.gate)) return;
  look_ahead(arguments);
  if constexpr (shape.epilogue_kind.has_moments != 0) {
    sweep_and_sum<Element, Shape>(arguments);
  } else {
    const Tiling& tiling = arguments.tiling;
    unsigned rest = blockIdx.x * depthwise_threads + threadIdx.x;
    if (rest >= tiling.count) return;
    unsigned vector = shape.is_planar() ? 0 : take(rest, tiling.channels);
    Place out = take_space<Shape>(rest, tiling);
    if (shape.is_planar()) vector = take(rest, tiling.channels);
    out.image = static_cast<int>(rest);
    out.channel = static_cast<int>(vector) * shape.out.channels;
    PivotedSums<Shape.out.channels> unused;
    sweep_depthwise_tile<Element, Shape>(arguments, out, {arguments.filter, vector}, unused);
  }
}

/// Brings a filter of any strides into the order that `depthwise` reads, a thread for each weight.
template <class Element, DepthwiseShape Shape>
void depthwise_filter(const SweepArguments& arguments) {
  constexpr DepthwiseShape shape = Shape;
  constexpr unsigned group_size = vectors_per_filter_group * shape.out.channels;
  admit_next_kernel();
  const unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned rest = number;
  unsigned channel = take(rest, group_size);
  const int tap = take(rest, shape.taps());
  const int in = take(rest, shape.in.fan_in);
  channel += rest * group_size;
  if (channel >= unsigned(arguments.out.channels)) return;
  const int out = take(channel, shape.in.fan_out);
  static_cast<ComputeType<Element>*>(const_cast<void*>(arguments.out.data))[number] =
      static_cast<const Element*>(arguments.filter.data)[offset_of_weight<Shape>(
          arguments.filter, static_cast<int>(channel), out, in, tap)];
}

}  // namespace faltung::cuda
