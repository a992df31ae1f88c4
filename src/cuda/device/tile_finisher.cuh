// Stores a finished tile with channels last, and on the way does the parts of an epilogue that need
// whole pixels or further tensors: the addend, the norm, their activation or its gradient, and the
// sums.
#pragma once

#include "cuda/device/activation_gradient.cuh"
#include "cuda/device/pixel_norm.cuh"
#include "cuda/device/run_sums.cuh"
#include "cuda/device/shared_tile.cuh"

namespace faltung::cuda {

/// `Parts` shared tiles lie side by side, and hold one stretch of channels. Each thread keeps its
/// run of those, so that it reads their coefficients once.
template <class Element, SharedTile Shape, EpilogueKind Kind, int Threads, int Parts = 1>
class TileFinisher {
  static constexpr int run = Shape.channel_run;
  static constexpr int lanes = Shape.lanes_for(Parts);
  static constexpr int rows = Threads / lanes;
  static constexpr int pixels = Shape.images * Shape.space[0] * Shape.space[1] * Shape.space[2];
  static constexpr int batch = smaller(4, parts_of(pixels, rows));
  using Values = Vector<Element, run>;
  using Saved = SavedRun<Element, Kind, run>;

 public:
  __forceinline__ TileFinisher(const SweepArguments& arguments, const Place& corner,
                               int channel_end, const Element* smem)
      : arguments_(arguments), corner_(corner) {
    constexpr SharedTile tile = Shape;
    const auto own = static_cast<int>(threadIdx.x % lanes) * run;
    corner_.channel += own;
    has_channels_ = own < Parts * tile.channels && corner_.channel < channel_end;
    smem_ = smem + (has_channels_ ? own / tile.channels * tile.size + own % tile.channels : 0);
    if constexpr (Kind.saved_tensors != 0)
      saved_norm_ =
          SavedNorm<run>::load(arguments.block.saved, corner.image, corner_.channel, has_channels_);
    if constexpr (Kind.norm != 0) {
#pragma unroll
      for (int i = 0; i < run; ++i) {
        const int channel = has_channels_ ? corner_.channel + i : 0;
        scales_[i] = read_coefficient(arguments.block.norm.scale, 0, channel, 1);
        shifts_[i] = read_coefficient(arguments.block.norm.shift, 0, channel, 0);
      }
    }
  }

  __forceinline__ void store() {
    store_pixels();
    store_moments();
  }

  /// For another tile of the same channels and images.
  __forceinline__ void move_to(int axis, int position) { corner_.space[axis] = position; }

  __forceinline__ void store_pixels() {
#pragma unroll 1
    for (int first = 0; first < pixels; first += batch * rows) {
      Pixel own[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i)
        own[i] = pixel_at(first + i * rows + threadIdx.x % Threads / lanes);
#pragma unroll
      for (const Pixel& pixel : own) finish(pixel);
    }
  }

  /// Of the pixels since the last call. A slot has `tiles` tiles along the `long_axis`.
  __forceinline__ void store_moments(int long_axis = 0, int tiles = 1) {
    if constexpr (Kind.has_moments != 0) leave_moments(long_axis, tiles);
    sums_ = {};
  }

 private:
  struct Pixel {
    bool present;
    Element* out;
    Bits<Values::bytes> sums;
    Bits<Values::bytes> addends;
    Saved saved;
  };

  __forceinline__ Pixel pixel_at(unsigned number) const {
    constexpr SharedTile tile = Shape;
    const Image& out = arguments_.out;
    Pixel pixel{has_channels_ && number < pixels, nullptr, {}, {}, {}};
    number = pixel.present ? number : 0;
    Place in_tile;
    Place at = corner_;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      in_tile.space[axis] = take_small(number, tile.space[axis]);
      at.space[axis] += in_tile.space[axis];
      pixel.present &= at.space[axis] < out.space[axis];
    }
    in_tile.image = static_cast<int>(number);
    at.image += in_tile.image;
    pixel.present &= at.image < out.batch;
    pixel.out = address_of<Element>(out, at);
    pixel.sums = load_shared<Values::bytes>(smem_ + offset_in_smem<Shape>(in_tile));
    if constexpr (Kind.has_addend != 0) {
      const BlockArguments& block = arguments_.block;
      pixel.addends = load_global<Values::bytes>(
          static_cast<const Element*>(block.addend) + offset_at(at, block.addend_strides),
          pixel.present);
    }
    pixel.saved = Saved::load(arguments_.block.saved, pixel.out, pixel.present);
    return pixel;
  }

  __forceinline__ void finish(const Pixel& pixel) {
    Values values = Values::of(pixel.sums);
    if constexpr (Kind.has_addend != 0) {
      const Values addends = Values::of(pixel.addends);
#pragma unroll
      for (int i = 0; i < run; ++i) values.at[i] += arguments_.block.gamma * addends.at[i];
    }
    if constexpr (Kind.norm != 0) {
      const PixelMap map = map_of_pixel<Kind.norm, lanes>(
          arguments_.block.norm, arguments_.out.channels, [&](const auto& use) {
            if (!pixel.present) return;
#pragma unroll
            for (const float value : values.at) use(value);
          });
#pragma unroll
      for (int i = 0; i < run; ++i) values.at[i] = map(values.at[i]) * scales_[i] + shifts_[i];
    }
    const auto slope = static_cast<float>(arguments_.epilogue.slope);
    const auto bits = Kind.saved_tensors != 0
                          ? pixel.saved.gradient_bits(values, saved_norm_, slope)
                          : activated_bits<Kind.last_activation>(values, slope);
    store_global<Values::bytes>(pixel.out, bits, pixel.present);
    if (Kind.has_moments == 0 || !pixel.present) return;
    if constexpr (Kind.has_statistics()) {
      sums_.add_to_statistics(Values::of(bits));
    } else {
      sums_.add(Values::of(bits), pixel.saved.distances(saved_norm_));
    }
  }

  __forceinline__ void leave_moments(int long_axis, int tiles) {
    using Totals = LaneTotals<run, lanes>;
    constexpr SharedTile tile = Shape;
    if constexpr (Kind.has_statistics()) {
      sums_.template share_pivots<lanes>();
      Totals::template gather<false>(sums_.pivots);
    }
    Totals::gather(sums_.sums);
    Totals::gather(sums_.products);
    if (!has_channels_ || !Totals::is_owner()) return;
    Index slots = Threads / warp_size;
    Index slot = threadIdx.x % Threads / warp_size;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      slot += corner_.space[axis] / (tile.space[axis] * (axis == long_axis ? tiles : 1)) * slots;
      slots *= arguments_.tiling.space[axis].value;
    }
#pragma unroll
    for (int i = 0; i < Totals::kept; ++i) {
      arguments_.block.moments.at(corner_.image / tile.images,
                                  corner_.channel + Totals::first() + i, slot) = sums_.moments(i);
    }
  }

  const SweepArguments& arguments_;
  /// With this thread's first channel.
  Place corner_;
  bool has_channels_;
  const Element* smem_;
  float scales_[run];
  float shifts_[run];
  SavedNorm<run> saved_norm_{};
  PivotedSums<run> sums_;
};

/// Starts to bring what the epilogue reads beside the outputs, while the products run.
template <EpilogueKind Kind, class Element, SharedTile Shape, int Threads>
__forceinline__ void start_epilogue(const SweepArguments& arguments,
                                    const TileMover<Element, Shape, Threads>& mover) {
  if constexpr (Kind.has_beta != 0) mover.load_old(arguments.old_offset);
  if constexpr (Kind.saved_tensors != 0) {
    mover.for_each_sector([&](const Element* output) {
      SavedRun<Element, Kind, 1>::prefetch(arguments.block.saved, output);
    });
  }
}

/// Stores a tile in whichever way its epilogue needs.
template <EpilogueKind Kind, int Parts = 1, class Element, SharedTile Shape, int Threads>
__forceinline__ void store_outputs(const SweepArguments& arguments,
                                   const TileMover<Element, Shape, Threads>& mover) {
  if constexpr (Kind.finishes_tiles()) {
    TileFinisher<Element, Shape, Kind, Threads, Parts>(arguments, mover.corner(),
                                                       mover.channel_end(), mover.smem())
        .store();
  } else {
    mover.store();
  }
}

}  // namespace faltung::cuda
