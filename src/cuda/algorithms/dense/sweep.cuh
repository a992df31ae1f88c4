// Wide groups and dense layers on Hopper: forward and backward-data. A product's rows are output
// channels, and its columns a run of slots in the input tile, so each tap is the same run, shifted.
// The slots between rows give sums that nobody reads. Weights go straight into registers.
#pragma once

#include "cuda/algorithms/dense/tile_pipeline.cuh"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/fragments.cuh"
#include "cuda/device/tile_finisher.cuh"
#include "cuda/device/wgmma.cuh"

namespace faltung::cuda {

/// A group's channels, and how a block's tiles and buffers cut them.
template <DenseShape Shape>
struct Fans {
  __forceinline__ explicit Fans(const SweepArguments& arguments)
      : in(arguments.in.channels / arguments.groups),
        out(arguments.out.channels / arguments.groups),
        rounds(parts_of(in, int{Shape.in.channels})),
        tiles(parts_of(out, int{Shape.warpgroups * warpgroup_rows})) {}

  int in;
  int out;
  int rounds;
  int tiles;
};

/// One warpgroup's sums. The packed filter is [channel tile][warpgroup][round][step][thread].
template <class Element, DenseShape Shape>
class DenseSweep {
  static constexpr int held = Shape.products;
  static constexpr int batch = parts_of(held, 3);
  static constexpr int batches = parts_of(held, batch);
  static constexpr int stretch = Shape.stretch();
  static constexpr int columns = Shape.columns;
  static constexpr int phases = Shape.phases();
  static constexpr int chunk_bytes = Shape.in.chunk_pitch * sizeof(Element);

 public:
  static constexpr int weights_per_round = Shape.steps() * warpgroup_threads;

  __forceinline__ explicit DenseSweep(const Bits<16>* weights) {
    unroll<batches - 1>([&]<int Batch> { fetch<Batch>(weights); });
  }

  __forceinline__ void clear() {
#pragma unroll
    for (auto& sums : sums_) {
      sums = {};
      pin<columns>(sums);
    }
  }

  /// It has the first weights of this round, and leaves with those of the `next`.
  __forceinline__ void add_round(const Element* in, const Bits<16>* weights, const Bits<16>* next) {
    constexpr int stretches = Shape.steps() / stretch;
    constexpr int elements = stretch / Shape.taps() * 2 * Shape.in.chunk_pitch;
#pragma unroll 1
    for (int number = 0; number < stretches; ++number) {
      const Bits<16>* after = number + 1 < stretches ? weights + stretch * warpgroup_threads : next;
      add_stretch(Squares(in + number * elements, chunk_bytes, 8 * 16), weights, after);
      weights = after;
    }
    end_products<0>();
  }

  /// `out` holds the old outputs if there is a beta. `terms` are those of this lane's two rows.
  __forceinline__ void finish(const EpilogueOp<Element, Shape.epilogue_kind>& epilogue_op,
                              const ChannelTerms<float> (&terms)[2], Element* out) {
    constexpr int pitch = Shape.out.pitches[2];
    constexpr bool has_beta = Shape.epilogue_kind.has_beta != 0;
    const int lane = lane_number();
    const auto finish_eight = [&](const float (&sums)[4], Element* eight) {
      const auto own = [&](int i) {
        return eight + (lane % 4 * 2 + i % 2) * pitch + lane / 4 + i / 2 * 8;
      };
      Vector<Element, 4> values;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values.at[i] = epilogue_op(sums[i], has_beta ? float(*own(i)) : 0, terms[i / 2]);
      const auto bits = activated_bits<Shape.epilogue_kind.activation>(values, epilogue_op.slope());
      if constexpr (is_same<Element, float>) {
#pragma unroll
        for (int i = 0; i < 4; ++i) *own(i) = __uint_as_float(bits.at[i]);
      } else {
        if constexpr (has_beta) __syncwarp();
        store_matrices(eight + lane % 8 * pitch + lane / 8 % 2 * 8, bits);
      }
    };
#pragma unroll
    for (int phase = 0; phase < phases; ++phase) {
      pin<columns>(sums_[phase]);
#pragma unroll
      for (int column = 0; column < columns; column += 8)
        finish_eight(sums_[phase].at[column / 8], out + (phase * columns + column) * pitch);
    }
  }

 private:
  // Once a batch has started, the one before it is done, and its registers take new weights.
  __forceinline__ void add_stretch(const Squares& squares, const Bits<16>* weights,
                                   const Bits<16>* next) {
    unroll<stretch / held * batches>([&]<int Number> {
      constexpr int first = Number % batches * batch;
      begin_products();
      unroll<smaller(held, first + batch), first>([&]<int Slot> {
        constexpr int step = Number / batches * held + Slot;
        constexpr int tap = step % Shape.taps();
        constexpr int phase = Shape.phase_of_tap(tap);
        constexpr int bytes =
            step / Shape.taps() * 2 * chunk_bytes + Shape.offset_of_tap(tap) * sizeof(Element);
        start_product<Element, columns>(sums_[phase], weights_[Slot], squares, bytes);
      });
      end_products<1>();
      constexpr int ahead = Number + batches - 1;
      constexpr int step = ahead / batches * held;
      fetch<ahead % batches>(step < stretch ? weights + step * warpgroup_threads : next);
    });
  }

  template <int Batch>
  __forceinline__ void fetch(const Bits<16>* weights) {
    unroll<smaller(held, (Batch + 1) * batch), Batch * batch>(
        [&]<int Slot> { weights_[Slot] = load_ahead(weights + Slot * warpgroup_threads); });
  }

  typename Choice<(phases > 1), NarrowSums, WgmmaSums>::Type sums_[phases];
  Bits<16> weights_[held];
};

template <class Element, DenseShape Shape, class Tiles>
__forceinline__ void load_sweep_tiles(const SweepArguments& arguments, Tiles& pipeline) {
  using In = TileMover<Element, Shape.in, Shape.producers() * warpgroup_threads>;
  constexpr int channels = Shape.in.channels;
  const Fans<Shape> fans(arguments);
#pragma unroll 1
  for (unsigned number = blockIdx.x; number < arguments.tiling.count; number += gridDim.x) {
    unsigned tile = number;
    const int first = take(tile, arguments.tiling.channels) / fans.tiles * fans.in;
    Place corner = Corners<Shape>(tile, arguments.tiling).in;
#pragma unroll 1
    for (corner.channel = first; corner.channel < first + fans.in; corner.channel += channels) {
      pipeline.fill([&](Element* smem) {
        const In in(arguments.in, corner, first + fans.in, smem);
        in.load(arguments.prologue);
        in.finish_prologue(arguments.prologue);
      });
    }
  }
}

/// A warpgroup's part of a tile's outputs, which move through its own shared memory.
template <class Element, DenseShape Shape>
class DenseOutputs {
 public:
  __forceinline__ DenseOutputs(const SweepArguments& arguments, const Fans<Shape>& fans,
                               unsigned number, int warpgroup, Element* smem)
      : arguments_(arguments), warpgroup_(warpgroup), smem_(smem) {
    constexpr int warpgroups = Shape.warpgroups;
    // The compiler would else keep the addresses of the old outputs in registers for the new ones.
    asm volatile("" : "+r"(number));
    unsigned group = take(number, arguments.tiling.channels);
    const int first = (take(group, fans.tiles) * warpgroups + warpgroup) * warpgroup_rows;
    end_ = (static_cast<int>(group) + 1) * fans.out;
    corner_ = Corners<Shape>(number, arguments.tiling).out;
    corner_.channel = end_ - fans.out + first;
  }

  __forceinline__ void start() const {
    if constexpr (Shape.epilogue_kind.has_beta != 0) sync();
    start_epilogue<Shape.epilogue_kind>(arguments_, mover());
  }

  __forceinline__ void write(DenseSweep<Element, Shape>& sweep) const {
    constexpr int channels = Shape.out.channels;
    const EpilogueOp<Element, Shape.epilogue_kind> epilogue_op(arguments_);
    const int row = static_cast<int>(threadIdx.x % warpgroup_threads / warp_size) * 16;
    const int channel = corner_.channel + row + lane_number() / 4;
    const ChannelTerms<float> terms[2] = {epilogue_op.terms_of(smaller(channel, end_ - 1)),
                                          epilogue_op.terms_of(smaller(channel + 8, end_ - 1))};
    if constexpr (Shape.epilogue_kind.has_beta != 0) finish_own_copies();
    sync();
    if (row < channels) sweep.finish(epilogue_op, terms, smem_ + row);
    sync();
    constexpr int size = Shape.out.size;
    const int before = parts > 1 ? warpgroup_ : 0;
    Place corner = corner_;
    corner.channel -= before * warpgroup_rows;
    store_outputs<Shape.epilogue_kind, parts>(
        arguments_, TileMover<Element, Shape.out, parts * warpgroup_threads>(
                        arguments_.out, corner, end_, smem_ - before * size));
  }

 private:
  static constexpr int parts = Shape.storing_warpgroups();

  __forceinline__ void sync() const {
    if constexpr (parts > 1) {
      sync_warpgroups<parts>();
    } else {
      sync_warpgroup(warpgroup_);
    }
  }

  __forceinline__ auto mover() const {
    return TileMover<Element, Shape.out, warpgroup_threads>(arguments_.out, corner_, end_, smem_);
  }

  const SweepArguments& arguments_;
  int warpgroup_;
  Element* smem_;
  Place corner_;
  int end_;
};

template <class Element, DenseShape Shape>
void dense(const SweepArguments& arguments) {
  using Tiles = TilePipeline<Element, Shape, Shape.in.size>;
  using Sweep = DenseSweep<Element, Shape>;
  const auto compute = [&](Tiles& pipeline, int warpgroup) {
    constexpr DenseShape shape = Shape;
    const Fans<Shape> fans(arguments);
    const auto* filter =
        once_written<Bits<16>>(arguments.filter.data) + threadIdx.x % warpgroup_threads;
    const auto weights_of = [&](unsigned number) {
      const int job = take(number, arguments.tiling.channels) * shape.warpgroups + warpgroup;
      return filter + job * fans.rounds * Sweep::weights_per_round;
    };
    const Bits<16>* weights = weights_of(blockIdx.x);
    Sweep sweep(weights);
#pragma unroll 1
    for (unsigned number = blockIdx.x; number < arguments.tiling.count; number += gridDim.x) {
      const auto outputs = [&] {
        constexpr int size = Shape.out.size;
        return DenseOutputs<Element, Shape>(arguments, fans, number, warpgroup,
                                            Tiles::memory_after_buffers() + warpgroup * size);
      };
      if constexpr (Shape.epilogue_kind.has_beta + Shape.epilogue_kind.saved_tensors != 0)
        outputs().start();
      sweep.clear();
#pragma unroll 1
      for (int left = fans.rounds; left > 0; --left) {
        const Bits<16>* next =
            left > 1 ? weights + Sweep::weights_per_round : weights_of(number + gridDim.x);
        // A long round would else become a call, with the sums in local memory.
        pipeline.drain([&](const Element* in)
                           __attribute__((always_inline)) { sweep.add_round(in, weights, next); });
        weights = next;
      }
      outputs().write(sweep);
    }
  };
  Tiles::run([&](Tiles& pipeline) { load_sweep_tiles<Element, Shape>(arguments, pipeline); },
             compute);
}

}  // namespace faltung::cuda
