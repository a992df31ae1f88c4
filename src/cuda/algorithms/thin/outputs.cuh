// From many channels to a few, on the tensor cores. A product's rows are patches of outputs, and
// its columns a patch's pixels and channels. So it reads each input once for all of a patch, and
// for all phases of strided backward-data.
#pragma once

#include "cuda/algorithms/thin/shape.hpp"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/stage.cuh"

namespace faltung::cuda {

/// The place of a column in its patch. Past the last column, `image` is not 0.
template <ThinShape Shape>
__forceinline__ Place place_of_column(unsigned column) {
  constexpr ThinShape shape = Shape;
  Place at;
  at.channel = take_small(column, shape.channels);
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) at.space[axis] = take_small(column, shape.patch[axis].tile);
  at.image = static_cast<int>(column);
  return at;
}

/// The tap at which a column meets an input under its patch, or -1.
template <ThinShape Shape>
__forceinline__ int tap_at(const Place& input, const Place& column) {
  constexpr ThinShape shape = Shape;
  bool meets = column.image == 0;
  int tap = 0;
  int taps = 1;
#pragma unroll
  for (int axis = 2; axis >= 0; taps *= shape.patch[axis--].taps) {
    const Window& patch = shape.patch[axis];
    const int own = patch.tap_for(patch.first_input() + input.space[axis], column.space[axis]);
    meets &= own >= 0;
    tap += own * taps;
  }
  return meets ? tap : -1;
}

/// One warp's sums. The packed filter is [step][input under a patch][column tile][lane].
template <class Element, ThinShape Shape>
class ThinOutputs {
  static constexpr int row_tiles = Shape.row_tiles;
  static constexpr int column_tiles = Shape.column_tiles;
  static constexpr int patches = Shape.patches();

 public:
  static constexpr int steps = Shape.stage.in.channels / (2 * chunk_length<Element>);

  __forceinline__ explicit ThinOutputs(const Element* in)
      : first_patch_(static_cast<int>(threadIdx.x / warp_size) * 16 * row_tiles) {
    constexpr ThinShape shape = Shape;
#pragma unroll
    for (int row = 0; row < row_tiles; ++row) {
      Place at = place_of_patch(smaller(first_patch_ + 16 * row + row_of_lane(), patches - 1));
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const Window& patch = shape.patch[axis];
        at.space[axis] = at.space[axis] / patch.upsample * patch.stride + patch.first_input();
      }
      rows_[row] = in + offset_in_smem<Shape.stage.in>(at) + column_of_lane<Element>();
    }
  }

  /// With `SkipsZeros`, an input reaches only the columns that meet it.
  template <bool SkipsZeros>
  __forceinline__ void add_round(const Bits<8>* weights) {
    constexpr ThinShape shape = Shape;
    constexpr int lines = shape.reach(0) * shape.reach(1);
    constexpr int unrolled = SkipsZeros ? 1 : lines;
    weights += lane_number();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll unrolled
      for (unsigned line = 0; line < lines; ++line) {
        Place at{0, step * 2 * chunk_length<Element>, {}};
        unsigned rest = line;
        at.space[1] = take_small(rest, shape.reach(1));
        at.space[0] = static_cast<int>(rest);
#pragma unroll
        for (int i = 0; i < shape.reach(2); ++i, weights += column_tiles * warp_size) {
          at.space[2] = i;
          add_input<SkipsZeros>(at, weights);
        }
      }
    }
  }

  /// Clears the sums of the whole block if one of them is not finite, and says so.
  __forceinline__ bool starts_over() {
    float total = 0;
#pragma unroll
    for (const auto& row : sums_) total += row[0][0] + row[0][2];
    if (__syncthreads_or(is_finite(total) ? 0 : 1) == 0) return false;
    clear(sums_);
    return true;
  }

  /// `out` holds the old outputs if there is a beta.
  __forceinline__ void finish(const EpilogueOp<Element, Shape.epilogue_kind>& epilogue_op,
                              Element* out) const {
    constexpr bool has_beta = Shape.epilogue_kind.has_beta != 0;
    constexpr auto activation = static_cast<Activation>(Shape.epilogue_kind.activation);
    const int lane = lane_number();
    Element* rows[2 * row_tiles];
#pragma unroll
    for (int row = 0; row < 2 * row_tiles; ++row)
      rows[row] = out + offset_of_output(place_of_patch(first_patch_ + 8 * row + lane / 4));
#pragma unroll
    for (int i = 0; i < 2 * column_tiles; ++i) {
      const Place at = place_of_column<Shape>(i / 2 * 8 + lane % 4 * 2 + i % 2);
      const auto terms = epilogue_op.terms_of(at.channel);
#pragma unroll
      for (int row = 0; row < 2 * row_tiles; ++row) {
        if (at.image != 0 || first_patch_ + 8 * row + lane / 4 >= patches) continue;
        Element& own = rows[row][offset_of_output(at)];
        const float sum = sums_[row / 2][i / 2][row % 2 * 2 + i % 2];
        const float result = epilogue_op(sum, has_beta ? float(own) : 0, terms);
        own = Element(activate<Element>(activation, epilogue_op.slope(), result));
      }
    }
  }

 private:
  static __forceinline__ Place place_of_patch(unsigned number) {
    constexpr ThinShape shape = Shape;
    Place at;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const int outputs = shape.axes[axis].tile / (axis == 2 ? shape.folded : 1);
      const int size = shape.patch[axis].tile;
      at.space[axis] = take_small(number, outputs / size) * size;
    }
    at.image = static_cast<int>(number);
    return at;
  }

  static __forceinline__ int offset_of_output(Place at) {
    constexpr int folded = Shape.folded;
    at.space[2] = at.space[2] * folded + at.channel % folded;
    at.channel /= folded;
    return offset_in_smem<Shape.stage.out>(at);
  }

  template <bool SkipsZeros>
  __forceinline__ void add_input(const Place& input, const Bits<8>* weights) {
    const int offset = offset_in_smem<Shape.stage.in>(input);
    const int lane = lane_number();
    unsigned meeting = 0;
    Words<unsigned, 4> a[row_tiles];
#pragma unroll
    for (int row = 0; row < row_tiles; ++row) a[row] = load_matrices<4>(rows_[row] + offset);
#pragma unroll
    for (int column = 0; column < column_tiles; ++column) {
      const auto b = load_shared<8>(weights + column * warp_size);
      if (SkipsZeros && column % 4 == 0) {
        const int tap = tap_at<Shape>(input, place_of_column<Shape>(8 * column + lane));
        meeting = __ballot_sync(0xffffffffU, tap >= 0 ? 1 : 0) >> (lane % 4 * 2);
      }
#pragma unroll
      for (int row = 0; row < row_tiles; ++row) {
        multiply_some<Element, 2>(sums_[row][column], a[row].at, b.at, [&](int i) {
          return !SkipsZeros || (meeting >> (column % 4 * 8 + i % 2) & 1U) != 0;
        });
      }
    }
  }

  int first_patch_;
  const Element* rows_[row_tiles];
  float sums_[row_tiles][column_tiles][4] = {};
};

template <class Element, ThinShape Shape>
void thin_outputs(const SweepArguments& arguments) {
  using Both = SharedTiles<Element, Shape>;
  using Product = ThinOutputs<Element, Shape>;
  constexpr Stage stage = Shape.stage;
  constexpr int channels = stage.in.channels;
  constexpr int thin_channels = stage.out.channels;
  constexpr int round_size = Product::steps * Shape.step_bytes() / 16;
  auto* memory = shared_memory<Element>();
  auto* weights = reinterpret_cast<Bits<16>*>(memory + stage.size());
  const auto tiles_from = [&](int channel) {
    return Both::at(arguments.in, arguments.out, arguments.tiling, blockIdx.x,
                    {channel, channels, 0, thin_channels}, memory);
  };
  look_ahead(arguments);
  start_epilogue<Shape.epilogue_kind>(arguments, tiles_from(0).out);
  Product product(memory);
  const auto* packed = reinterpret_cast<const Bits<8>*>(weights);
  const auto add_rounds = [&]<bool SkipsZeros> {
#pragma unroll 1
    for (int round = 0; round * channels < arguments.in.channels; ++round) {
      if (round > 0) __syncthreads();
      // A lone round is still there from the first time.
      if (!SkipsZeros || channels < arguments.in.channels) {
        const Both tiles = tiles_from(round * channels);
        tiles.in.load(arguments.prologue);
        const auto* filter = once_written<Bits<16>>(arguments.filter.data) + round * round_size;
        for (unsigned i = threadIdx.x; i < round_size; i += Both::threads)
          start_copy<16>(weights + i, filter + i, true);
        tiles.in.finish_prologue(arguments.prologue);
        finish_copies();
      }
      product.template add_round<SkipsZeros>(packed);
    }
  };
  add_rounds.template operator()<false>();
  if constexpr (Shape.has_zero_weights()) {
    if (product.starts_over()) add_rounds.template operator()<true>();
  }
  product.finish(EpilogueOp<Element, Shape.epilogue_kind>(arguments), memory + Both::in_size);
  __syncthreads();
  store_outputs<Shape.epilogue_kind>(arguments, tiles_from(0).out);
}

/// Brings a filter of any strides into the order that `thin_outputs` reads, a thread for each word.
template <class Element, ThinShape Shape>
void thin_outputs_filter(const SweepArguments& arguments) {
  constexpr ThinShape shape = Shape;
  admit_next_kernel();
  const unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned rest = number;
  int in = take(rest, 2) * chunk_length<Element>;
  in += take(rest, 4) * word_length<Element>;
  const Place out = place_of_column<Shape>(take(rest, shape.columns()));
  Place input;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) input.space[axis] = take(rest, shape.reach(axis));
  const int tap = tap_at<Shape>(input, out);
  in += static_cast<int>(rest) * 2 * chunk_length<Element>;
  if (in >= padded_to(arguments.in.channels, shape.stage.in.channels)) return;
  static_cast<unsigned*>(const_cast<void*>(arguments.out.data))[number] =
      word_of<Element>([&](int i) {
        return weight_at<Element, Shape>(arguments.filter, out.channel, in + i, tap,
                                         tap >= 0 && in + i < arguments.in.channels);
      });
}

}  // namespace faltung::cuda
