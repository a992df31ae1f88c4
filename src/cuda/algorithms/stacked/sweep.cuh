// Dense layers with few channels on Hopper, where `dense` would leave rows of its products empty.
// Here the rows are pixels of one input plane, and the columns are the output channels under each
// tap across the planes. So a product adds to several output planes, whose sums move up by one
// with each input plane. A block keeps its weights in shared memory.
#pragma once

#include "cuda/algorithms/dense/tile_pipeline.cuh"
#include "cuda/algorithms/stacked/shape.hpp"
#include "cuda/device/stage.cuh"
#include "cuda/device/wgmma_shared.cuh"

namespace faltung::cuda {

/// Output planes [first, end) of one tile.
struct PlaneRange {
  /// That of the first warpgroup.
  Place corner;
  int first;
  int end;
};

/// Blocks share the planes of all tiles evenly. Where the grid allows it, those of a row of tiles
/// go through the same planes together, so that the L2 cache serves the lines that they share.
template <StackedShape Shape>
class PlaneRanges {
  static constexpr int axis = Shape.axis;

 public:
  __forceinline__ explicit PlaneRanges(const SweepArguments& arguments) : arguments_(arguments) {
    unsigned shares = gridDim.x / arguments.tiling.channels.value;
    unsigned share = blockIdx.x / arguments.tiling.channels.value;
    Index stretches = Index{tiles_along(0)} * tiles_along(1) * image_tiles();
    if (shares % tiles_along(2) == 0) {
      column_ = take(share, tiles_along(2));
      shares /= tiles_along(2);
    } else {
      stretches *= tiles_along(2);
    }
    next_ = static_cast<unsigned>(stretches * share / shares);
    end_ = static_cast<unsigned>(stretches * (share + 1) / shares);
  }

  __forceinline__ bool has_more() const { return next_ < end_; }

  __forceinline__ PlaneRange take_next() {
    constexpr StackedShape shape = Shape;
    constexpr int stretch = shape.plane.axes[axis].tile;
    unsigned rest = next_;
    const int first = take(rest, arguments_.tiling.space[axis]);
    const int end = smaller(tiles_along(axis), first + static_cast<int>(end_ - next_));
    next_ += end - first;
    PlaneRange range{{}, first * stretch, smaller(end * stretch, arguments_.out.space[axis])};
#pragma unroll
    for (int other = 2; other >= 0; --other) {
      if (other == axis) continue;
      const int tile = other == 2 && column_ >= 0 ? column_ : take(rest, tiles_along(other));
      range.corner.space[other] = tile * shape.plane.axes[other].tile * warpgroups_along(other);
    }
    range.corner.image = static_cast<int>(rest) * shape.plane.in.images;
    return range;
  }

  /// Whether that plane of the padded input has anything but zeros.
  __forceinline__ bool has_inputs(int plane) const {
    return Shape.plane.in.prologue.padding_mode != 0 ||
           is_inside(plane - arguments_.tiling.pad[axis], arguments_.in.space[axis]);
  }

 private:
  static __forceinline__ int warpgroups_along(int of) {
    return Shape.across != across_images && Shape.across == of ? Shape.plane.warpgroups : 1;
  }
  __forceinline__ int tiles_along(int of) const {
    return parts_of(static_cast<int>(arguments_.tiling.space[of].value), warpgroups_along(of));
  }
  __forceinline__ int image_tiles() const {
    return parts_of(arguments_.out.batch, int{Shape.plane.in.images});
  }

  const SweepArguments& arguments_;
  /// The tile along the width, if the block keeps it.
  int column_ = -1;
  unsigned next_;
  unsigned end_;
};

/// The warpgroups multiply one after the other, so that each one's stores overlap the others'
/// products. Left alone they would stay in step, and the tensor cores would idle during the stores.
template <int Warpgroups>
class ProductTurns {
 public:
  __forceinline__ explicit ProductTurns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == Warpgroups - 1) pass();
  }

  __forceinline__ void wait() const {
    if constexpr (Warpgroups > 1)
      asm volatile("bar.sync %0, %1;" ::"r"(first_barrier + warpgroup_), "n"(threads) : "memory");
  }

  __forceinline__ void pass() const {
    const int next = warpgroup_ == Warpgroups - 1 ? 0 : warpgroup_ + 1;
    if constexpr (Warpgroups > 1)
      asm volatile("bar.arrive %0, %1;" ::"r"(first_barrier + next), "n"(threads) : "memory");
  }

  __forceinline__ void end() const {
    if (warpgroup_ == 0) wait();
  }

 private:
  /// After those of sync_warpgroup().
  static constexpr int first_barrier = 1 + Warpgroups;
  static constexpr int threads = 2 * warpgroup_threads;

  int warpgroup_;
};

/// One warpgroup's sums. Their first columns are those of the output plane that ends next.
template <class Element, StackedShape Shape>
class StackedSums {
  static constexpr int products = Shape.plane.products;
  static constexpr int columns = Shape.columns();
  static constexpr int eights = Shape.plane.columns / 8;
  static constexpr int taps = Shape.plane.taps();
  static constexpr int steps = Shape.plane.steps();
  static constexpr int chunk_bytes = Shape.plane.in.chunk_pitch * sizeof(Element);
  static constexpr int step_bytes = 2 * 16 * columns;

 public:
  __forceinline__ void add_round(const Element* in, const char* weights, int round,
                                 const ProductTurns<Shape.plane.warpgroups>& turns) {
    constexpr int eight_bytes = Shape.eight_step(Shape.plane.in) * sizeof(Element);
    const Squares pixels(in, chunk_bytes, eight_bytes);
    const Squares filter(weights + round * steps * step_bytes, step_bytes / 2, 8 * 16);
    pin_all();
    begin_products();
    turns.wait();
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      constexpr StackedShape shape = Shape;
      // The next warpgroup takes a few products' time to start.
      if (step == steps - smaller(steps, parts_of(3, products))) turns.pass();
      const int bytes =
          step / taps * 2 * chunk_bytes + shape.plane.offset_of_tap(step % taps) * sizeof(Element);
#pragma unroll
      for (int product = 0; product < products; ++product) {
        start_shared_product<Element, columns>(sums_[product], pixels,
                                               bytes + product * shape.product_width() * 16, filter,
                                               step * step_bytes);
      }
    }
    end_products<0>();
    pin_all();
  }

  /// `out` holds the old outputs if there is a beta.
  __forceinline__ void finish(const EpilogueOp<Element, Shape.plane.epilogue_kind>& epilogue_op,
                              const ChannelTerms<float>* terms, Element* out) const {
    constexpr int pitch = Shape.plane.out.pitches[2];
    constexpr int eight_step = Shape.eight_step(Shape.plane.out);
    constexpr int product_step = Shape.product_width() * pitch;
    const int lane = lane_number();
    out += static_cast<int>(threadIdx.x / warp_size % 4) * 2 * eight_step + lane / 4 * pitch;
#pragma unroll
    for (int eight = 0; eight < eights; ++eight) {
      const int channel = 8 * eight + lane % 4 * 2;
      const auto own = Vector<float, 4>::of(load_shared<16>(terms + channel));
#pragma unroll
      for (int i = 0; i < 2 * products; ++i) {
        finish_pair(epilogue_op, sums_[i / 2].at[eight] + i % 2 * 2, {own.at[0], own.at[1]},
                    {own.at[2], own.at[3]},
                    out + i / 2 * product_step + i % 2 * eight_step + channel);
      }
    }
  }

  __forceinline__ void move_up() {
#pragma unroll
    for (WgmmaSums& sums : sums_) {
#pragma unroll
      for (int i = 0; i < columns / 2; ++i) {
        const int from = i / 4 + eights;
        sums.at[i / 4][i % 4] = from < columns / 8 ? sums.at[smaller(from, 31)][i % 4] : 0;
      }
    }
  }

 private:
  __forceinline__ void pin_all() {
#pragma unroll
    for (WgmmaSums& sums : sums_) pin<columns>(sums);
  }

  WgmmaSums sums_[products];
};

template <class Element, StackedShape Shape, class Tiles>
__forceinline__ void load_planes(const SweepArguments& arguments, Tiles& pipeline) {
  using In = TileMover<Element, Shape.plane.in, warpgroup_threads>;
  constexpr StackedShape shape = Shape;
  for (PlaneRanges<Shape> ranges(arguments); ranges.has_more();) {
    const PlaneRange range = ranges.take_next();
    Place corner = range.corner;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      corner.space[axis] += shape.plane.in.fronts[axis] - arguments.tiling.pad[axis];
#pragma unroll 1
    for (int plane = range.first; plane < range.end + shape.taps - 1; ++plane) {
      if (!ranges.has_inputs(plane)) continue;
      corner.space[shape.axis] = plane - arguments.tiling.pad[shape.axis];
#pragma unroll 1
      for (int round = 0; round < shape.rounds; ++round) {
        corner.channel = round * shape.plane.in.channels;
        pipeline.fill([&](Element* smem) {
          const In in(arguments.in, corner, arguments.in.channels, smem);
          in.load(arguments.prologue);
          in.finish_prologue(arguments.prologue);
        });
      }
    }
  }
}

/// All warpgroups that multiply bring the block's weights, and after them its scales and biases.
template <class Element, StackedShape Shape>
__forceinline__ void load_weights(const SweepArguments& arguments, int channel_tile, char* to) {
  constexpr int chunks = Shape.weight_chunks();
  constexpr int channels = Shape.plane.columns;
  constexpr int warpgroups = Shape.plane.warpgroups;
  const int thread = static_cast<int>(threadIdx.x) - Shape.plane.producers() * warpgroup_threads;
  const EpilogueOp<Element, Shape.plane.epilogue_kind> epilogue_op(arguments);
  if (thread < channels) {
    reinterpret_cast<ChannelTerms<float>*>(to + 16 * chunks)[thread] =
        epilogue_op.terms_of(smaller(channel_tile * channels + thread, arguments.out.channels - 1));
  }
  const auto* from = once_written<Bits<16>>(arguments.filter.data) + channel_tile * chunks;
  for (int at = thread; at < chunks; at += warpgroups * warpgroup_threads)
    start_copy<16>(to + 16 * at, from + at, true);
  finish_own_copies();
  publish_to_products();
  sync_warpgroups<warpgroups>();
}

/// Stores a warpgroup's planes of one range.
template <class Element, StackedShape Shape,
          bool Finishes = Shape.plane.epilogue_kind.finishes_tiles()>
struct PlaneStorer {
  __forceinline__ PlaneStorer(const SweepArguments& /*arguments*/, const Place& /*corner*/,
                              bool /*has_outputs*/, const Element* /*smem*/) {}
  __forceinline__ void store(const auto& mover, int /*end*/) const { mover.store(); }
};

/// It keeps the sums for the moments over several planes.
template <class Element, StackedShape Shape>
class PlaneStorer<Element, Shape, true> {
 public:
  __forceinline__ PlaneStorer(const SweepArguments& arguments, const Place& corner,
                              bool has_outputs, const Element* smem)
      : finisher_(
            arguments, corner,
            has_outputs ? smaller(corner.channel + Shape.plane.columns, arguments.out.channels) : 0,
            smem) {}

  __forceinline__ void store(const auto& mover, int end) {
    constexpr int axis = Shape.axis;
    constexpr int stretch = Shape.plane.axes[axis].tile;
    const int plane = mover.corner().space[axis];
    finisher_.move_to(axis, plane);
    finisher_.store_pixels();
    if ((plane + 1) % stretch == 0 || plane + 1 == end) finisher_.store_moments(axis, stretch);
  }

 private:
  TileFinisher<Element, Shape.plane.out, Shape.plane.epilogue_kind, warpgroup_threads> finisher_;
};

template <class Element, StackedShape Shape, class Tiles>
__forceinline__ void multiply_planes(const SweepArguments& arguments, Tiles& pipeline,
                                     int warpgroup) {
  using Out = TileMover<Element, Shape.plane.out, warpgroup_threads>;
  constexpr StackedShape shape = Shape;
  constexpr EpilogueKind kind = Shape.plane.epilogue_kind;
  Element* const out = Tiles::memory_after_buffers() + warpgroup * shape.plane.out.size;
  char* const weights = reinterpret_cast<char*>(Tiles::memory_after_buffers() +
                                                shape.plane.warpgroups * shape.plane.out.size);
  const auto* terms =
      reinterpret_cast<const ChannelTerms<float>*>(weights + 16 * shape.weight_chunks());
  const auto channel_tile = static_cast<int>(blockIdx.x % arguments.tiling.channels.value);
  load_weights<Element, Shape>(arguments, channel_tile, weights);
  const ProductTurns<Shape.plane.warpgroups> turns(warpgroup);
  // What a range leaves in them belongs to planes before the next one's first.
  StackedSums<Element, Shape> sums;
  for (PlaneRanges<Shape> ranges(arguments); ranges.has_more();) {
    const PlaneRange range = ranges.take_next();
    Place corner = range.corner;
    corner.channel = channel_tile * shape.plane.columns;
    constexpr int across = shape.across;
    int& side = across == across_images ? corner.image : corner.space[across];
    side += warpgroup * (across == across_images ? 8 : shape.plane.axes[across].tile);
    const bool has_outputs =
        side < (across == across_images ? arguments.out.batch : arguments.out.space[across]);
    PlaneStorer<Element, Shape> storer(arguments, corner, has_outputs, out);
#pragma unroll 1
    for (int plane = range.first; plane < range.end + shape.taps - 1; ++plane) {
      corner.space[shape.axis] = plane - (shape.taps - 1);
      const bool stores = has_outputs && corner.space[shape.axis] >= range.first;
      const auto mover = [&] {
        return Out(arguments.out, corner, corner.channel + shape.plane.columns, out);
      };
      // All of the warpgroup has read the last plane before any of it writes the next.
      sync_warpgroup(warpgroup);
      if (stores) start_epilogue<kind>(arguments, mover());
#pragma unroll 1
      for (int round = 0; round < (ranges.has_inputs(plane) ? shape.rounds : 0); ++round) {
        pipeline.drain([&](const Element* in) __attribute__((always_inline)) {
          constexpr int step = Shape.warpgroup_step();
          sums.add_round(in + warpgroup * step, weights, round, turns);
        });
      }
      if (stores) {
        if constexpr (kind.has_beta != 0) {
          finish_own_copies();
          sync_warpgroup(warpgroup);
        }
        sums.finish(EpilogueOp<Element, kind>(arguments), terms, out);
        sync_warpgroup(warpgroup);
        storer.store(mover(), range.end);
      }
      sums.move_up();
    }
  }
  turns.end();
}

template <class Element, StackedShape Shape>
void stacked(const SweepArguments& arguments) {
  using Tiles = TilePipeline<Element, Shape.plane, Shape.plane.in.size, true>;
  Tiles::run([&](Tiles& pipeline) { load_planes<Element, Shape>(arguments, pipeline); },
             [&](Tiles& pipeline, int warpgroup) {
               multiply_planes<Element, Shape>(arguments, pipeline, warpgroup);
             });
}

/// Brings a filter of any strides into the order that `stacked` reads, a thread for each word.
template <class Element, StackedFilter Shape>
void stacked_filter(const SweepArguments& arguments) {
  constexpr StackedFilter shape = Shape;
  constexpr int stacked_taps = shape.axes[shape.axis].taps;
  constexpr int plane_taps = shape.axes[2].taps * (shape.axis == 0 ? shape.axes[1].taps : 1);
  admit_next_kernel();
  const unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned rest = number;
  int in = take(rest, 4) * word_length<Element>;
  int out = take(rest, shape.outputs);
  int tap = (stacked_taps - 1 - take(rest, stacked_taps)) * plane_taps;
  in += take(rest, 2) * chunk_length<Element>;
  tap += take(rest, plane_taps);
  in += take(rest, shape.inputs / (2 * chunk_length<Element>)) * 2 * chunk_length<Element>;
  if (rest >= arguments.tiling.channels.value) return;
  out += static_cast<int>(rest) * shape.outputs;
  static_cast<unsigned*>(const_cast<void*>(arguments.out.data))[number] =
      word_of<Element>([&](int i) {
        return weight_at<Element, Shape>(
            arguments.filter, out, in + i, tap,
            out < arguments.out.channels && in + i < arguments.in.channels);
      });
}

}  // namespace faltung::cuda
