// Depthwise convolution with channels last on the tensor cores. Along a row, convolving is a
// product with a banded matrix, which stays in registers for all rows of the filter. A block goes
// down its tile and multiplies each row of inputs by all of those, into the sums of as many rows.
#pragma once

#include "cuda/algorithms/banded/rows.cuh"

namespace faltung::cuda {

template <class Element, BandedShape Shape>
class BandedSweep {
  static constexpr int height = Shape.axes[1].taps;
  static constexpr int steps = Shape.steps;
  static constexpr int channels = Shape.channels;
  static constexpr int pixel_bytes = Shape.pixel_bytes();
  static constexpr int strip_bytes = Shape.strip_bytes();
  static constexpr bool has_beta = Shape.epilogue_kind.has_beta != 0;
  using Four = Vector<Element, warp_channels>;

 public:
  /// `weights` is [tap][channel].
  __forceinline__ BandedSweep(const SweepArguments& arguments, int first_channel,
                              const Element* weights)
      : epilogue_op_(arguments) {
    constexpr Window width = Shape.axes[2];
    const int lane = lane_number();
    const int own = static_cast<int>(consumer_thread() / warp_size) * warp_channels;
#pragma unroll
    for (int i = 0; i < warp_channels; ++i)
      terms_[i] =
          epilogue_op_.terms_of(smaller(first_channel + own + i, arguments.out.channels - 1));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int strip = lane / 4 + 8 * half;
      inputs_[half] =
          offset_of_strip<Shape, Shape.input_strips()>(strip) + lane % 4 * 2 * pixel_bytes;
      outputs_[half] = offset_of_strip<Shape, Shape.strips()>(strip) + lane % 4 * 2 * pixel_bytes;
    }
#pragma unroll
    for (int word = 0; word < 2 * steps; ++word) {
#pragma unroll
      for (int row = 0; row < height; ++row) {
        const auto at = [&](int input) {
          const int tap = width.tap_for(input, lane / 4);
          return tap < 0 ? Bits<8>{}
                         : load_shared<8>(weights + (row * width.taps + tap) * channels + own);
        };
        const auto words = paired(at(8 * word + lane % 4 * 2), at(8 * word + lane % 4 * 2 + 1));
#pragma unroll
        for (int i = 0; i < warp_channels; ++i) bands_[row][i][word] = words.at[i];
      }
    }
  }

  /// Adds a row of inputs, the `turn`th of each `height`, and finishes the row of outputs that it
  /// ends. False if those are not all finite.
  __forceinline__ bool add_row(int turn, char* stage) {
    clear_slot(turn);
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      unsigned a[warp_channels][4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const char* const from = stage + inputs_[word % 2] + (2 * step + word / 2) * strip_bytes;
        const auto words = paired(load_shared<8>(from), load_shared<8>(from + pixel_bytes));
#pragma unroll
        for (int i = 0; i < warp_channels; ++i) a[i][word] = words.at[i];
      }
#pragma unroll
      for (int row = height - 1; row >= 0; --row) {
#pragma unroll
        for (int i = 0; i < warp_channels; ++i)
          multiply<Element, 2>(sums_[(turn + height - row) % height][i], a[i],
                               bands_[row][i] + 2 * step);
      }
    }
    return finish(sums_[(turn + 1) % height], stage + Shape.input_bytes());
  }

 private:
  __forceinline__ void clear_slot(int slot) {
#pragma unroll
    for (int i = 0; i < 4 * warp_channels; ++i) sums_[slot][i / 4][i % 4] = 0;
  }

  // An input that is not finite reaches all eight outputs of its strip.
  __forceinline__ bool finish(const float (&sums)[warp_channels][4], char* out) const {
    float total = 0;
#pragma unroll
    for (const auto& own : sums) total += own[0] + own[2];
#pragma unroll
    for (int place = 0; place < 4; ++place) {
      constexpr int strips = Shape.images * Shape.strips();
      const int offset = outputs_[place / 2] + place % 2 * pixel_bytes;
      const bool is_in_tile =
          strips == product_strips || lane_number() / 4 + place / 2 * 8 < strips;
      Four values{};
      if (has_beta && is_in_tile) values = Four::of(load_shared<8>(out + offset));
#pragma unroll
      for (int i = 0; i < warp_channels; ++i)
        values.at[i] = epilogue_op_(sums[i][place], values.at[i], terms_[i]);
      if (is_in_tile)
        store_shared<8>(out + offset, activated_bits<Shape.epilogue_kind.activation>(
                                          values, epilogue_op_.slope()));
    }
    return is_finite(total);
  }

  EpilogueOp<Element, Shape.epilogue_kind> epilogue_op_;
  ChannelTerms<float> terms_[warp_channels];
  int inputs_[2];
  int outputs_[2];
  unsigned bands_[height][warp_channels][2 * steps];
  float sums_[height][warp_channels][4] = {};
};

/// The rows of inputs that a tile goes through, from the first under it.
template <BandedShape Shape>
struct RowSpan {
  static constexpr int halo = Shape.axes[1].taps - 1;

  // Those in the padding above the image add nothing.
  __forceinline__ RowSpan(const BandedTile<Shape>& tile, const Image& out)
      : first(tile.in.space[1] < 0 ? smaller(-tile.in.space[1], halo) : 0),
        end(smaller(Shape.axes[1].tile, out.space[1] - tile.out.space[1]) + halo) {}

  int first;
  int end;
};

/// A stage that comes back has a finished row. From the first flagged one on, none is stored.
template <class Element, BandedShape Shape>
__forceinline__ void move_rows(const SweepArguments& arguments, const BandedTile<Shape>& tile,
                               RowPipeline<Shape>& pipeline) {
  constexpr BandedShape shape = Shape;
  const RowSpan<Shape> rows(tile, arguments.out);
  const InputMover<Element, Shape> in(arguments.in, tile.in);
  const OutputMover<Element, Shape> out(arguments.out, tile.out);
  int flagged = pipeline.unflagged;
#pragma unroll 1
  for (int row = rows.first; row < rows.end + shape.stages; ++row) {
    const unsigned slot = pipeline.producer_acquire();
    char* const stage = pipeline.stage(slot);
    const int done = row - shape.stages - rows.halo;
    if (done >= 0) flagged = smaller(flagged, pipeline.flag(slot));
    if (done >= 0 && done < flagged)
      out.store(stage + shape.input_bytes(), tile.out.space[1] + done);
    if (row >= rows.end) {
      pipeline.skip();
      continue;
    }
    const int own = tile.in.space[1] + row;
    in.load(stage, own, is_inside(own, arguments.in.space[1]));
    if constexpr (Shape.epilogue_kind.has_beta != 0) {
      out.load(stage + shape.input_bytes(), tile.out.space[1] + row - rows.halo, row >= rows.halo,
               arguments.old_offset);
    }
    pipeline.producer_commit_once_copied();
  }
}

/// Lowers a stage's flag to its first row of outputs that the zeros around a band may have turned
/// into NaN.
template <class Element, BandedShape Shape>
__forceinline__ void multiply_rows(const SweepArguments& arguments, const BandedTile<Shape>& tile,
                                   RowPipeline<Shape>& pipeline, Element* weights) {
  constexpr BandedShape shape = Shape;
  constexpr unsigned count = shape.taps() * shape.channels;
  constexpr int threads = shape.warps() * warp_size;
  Bits<2> loaded[parts_of(count, threads)];
#pragma unroll
  for (int i = 0; i < parts_of(count, threads); ++i) {
    const unsigned at = consumer_thread() + i * threads;
    const int channel = tile.out.channel + static_cast<int>(at / shape.taps());
    const Index offset =
        offset_of_weight<Shape>(arguments.filter, channel, 0, 0, at % shape.taps());
    loaded[i] = load_global<2>(static_cast<const Element*>(arguments.filter.data) + offset,
                               at < count && channel < arguments.out.channels);
  }
#pragma unroll
  for (int i = 0; i < parts_of(count, threads); ++i) {
    const unsigned at = consumer_thread() + i * threads;
    if (at < count)
      store_shared<2>(weights + at % shape.taps() * shape.channels + at / shape.taps(), loaded[i]);
  }
  sync_consumers<Shape>();
  BandedSweep<Element, Shape> sweep(arguments, tile.out.channel, weights);
  const RowSpan<Shape> rows(tile, arguments.out);
  int row = rows.first;
  const auto take_turn = [&]<int Turn>(const auto& next) __attribute__((always_inline)) -> bool {
    const unsigned slot = pipeline.consumer_wait();
    const bool is_sound = sweep.add_row(Turn, pipeline.stage(slot));
    if (!is_sound && row >= rows.halo) atomicMin(&pipeline.flag(slot), row - rows.halo);
    pipeline.consumer_release();
    if (++row == rows.end) return false;
    if constexpr (Turn < RowSpan<Shape>::halo) return next.template operator()<Turn + 1>(next);
    return true;
  };
  while (take_turn.template operator()<0>(take_turn)) {
  }
}

/// The same on the CUDA cores and without those zeros, with a strip of one channel to a thread.
template <class Element, BandedShape Shape>
__forceinline__ void sum_rows_plainly(const SweepArguments& arguments,
                                      const BandedTile<Shape>& tile, int first_row, int rows,
                                      const Element* weights) {
  constexpr BandedShape shape = Shape;
  constexpr Window width = shape.axes[2];
  constexpr auto activation = static_cast<Activation>(shape.epilogue_kind.activation);
  const Image& out = arguments.out;
  const EpilogueOp<Element, Shape.epilogue_kind> epilogue_op(arguments);
  const int channel = static_cast<int>(consumer_thread() % shape.channels);
  if (tile.out.channel + channel >= out.channels) return;
  const auto terms = epilogue_op.terms_of(tile.out.channel + channel);
  constexpr unsigned strips = shape.images * shape.strips();
#pragma unroll 1
  for (unsigned job = first_row * strips + consumer_thread() / shape.channels; job < rows * strips;
       job += shape.warps() * warp_size / shape.channels) {
    const auto row = static_cast<int>(job / strips);
    const Place at = place_in_banded_tile<Shape>(tile.out, job % strips, row, channel);
    if (at.image >= out.batch) continue;
    float sums[strip_length] = {};
#pragma unroll 1
    for (int down = 0; down < shape.axes[1].taps; ++down) {
      const StripInputs<Element, Shape> inputs(
          arguments.in, place_in_banded_tile<Shape>(tile.in, job % strips, row + down, channel));
#pragma unroll
      for (int tap = 0; tap < width.taps; ++tap) {
        const float weight = weights[(down * width.taps + tap) * shape.channels + channel];
#pragma unroll
        for (int i = 0; i < strip_length; ++i)
          sums[i] += weight * inputs.at[width.position(i, tap)];
      }
    }
    Element* to = address_of<Element>(out, at);
#pragma unroll
    for (int i = 0; i < strip_length; ++i, to += out.strides.space[2]) {
      if (at.space[2] + i >= out.space[2]) break;
      const float old = shape.epilogue_kind.has_beta != 0 ? float(to[arguments.old_offset]) : 0;
      *to = Element(
          activate<Element>(activation, epilogue_op.slope(), epilogue_op(sums[i], old, terms)));
    }
  }
}

template <class Element, BandedShape Shape>
void banded(const SweepArguments& arguments) {
  unsigned number = blockIdx.x;
  const int channel_tile = take(number, arguments.tiling.channels);
  const BandedTile<Shape> tile(number, channel_tile, arguments.tiling);
  RowPipeline<Shape>::run(
      [&](RowPipeline<Shape>& pipeline) { move_rows<Element, Shape>(arguments, tile, pipeline); },
      [&](RowPipeline<Shape>& pipeline) {
        auto* const weights = pipeline.template after_flags<Element>();
        multiply_rows<Element, Shape>(arguments, tile, pipeline, weights);
        sync_consumers<Shape>();
        const int rows = RowSpan<Shape>(tile, arguments.out).end - RowSpan<Shape>::halo;
        int flagged = rows;
        for (int slot = 0; slot < Shape.stages; ++slot)
          flagged = smaller(flagged, pipeline.flag(slot));
        if (flagged < rows)
          sum_rows_plainly<Element, Shape>(arguments, tile, flagged, rows, weights);
      });
}

}  // namespace faltung::cuda
