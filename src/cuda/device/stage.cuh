// The main loops of the tensor-core kernels: which tile a block takes, and when its shared tiles
// move.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/fragments.cuh"
#include "cuda/device/tile_finisher.cuh"

namespace faltung::cuda {

/// The channels of the two images that a block works on.
struct ChannelRanges {
  int first_in;
  int ins;
  int first_out;
  int outs;
};

template <class Element, auto Shape>
struct SharedTiles {
  static constexpr int threads = Shape.stage.threads();
  static constexpr int in_size = Shape.stage.in.size;
  static constexpr int images = Shape.stage.out.images;
  using In = TileMover<Element, Shape.stage.in, threads>;
  using Out = TileMover<Element, Shape.stage.out, threads>;

  static __forceinline__ SharedTiles at(const Image& in, const Image& out, const Tiling& tiling,
                                        unsigned tile, const ChannelRanges& channels,
                                        Element* memory) {
    Place out_corner = take_space<Shape>(tile, tiling);
    out_corner.image = static_cast<int>(tile) * images;
    out_corner.channel = channels.first_out;
    Place in_corner = inputs_under<Shape>(out_corner, tiling);
    in_corner.channel = channels.first_in;
    return {In(in, in_corner, channels.first_in + channels.ins, memory),
            Out(out, out_corner, channels.first_out + channels.outs, memory + in_size)};
  }

  In in;
  Out out;
};

/// Runs one tile of a sweep. `prepare()` overlaps the loads, and `compute(in, out)` fills the out
/// shared tile, which holds the old outputs if there is a beta.
template <class Element, auto Shape, class Prepare, class Compute>
__forceinline__ void sweep_tile(const SweepArguments& arguments, unsigned tile,
                                const ChannelRanges& channels, const Prepare& prepare,
                                const Compute& compute) {
  using Both = SharedTiles<Element, Shape>;
  auto* memory = shared_memory<Element>();
  const Both smem_tiles =
      Both::at(arguments.in, arguments.out, arguments.tiling, tile, channels, memory);
  smem_tiles.in.load(arguments.prologue);
  look_ahead(arguments);
  start_epilogue<Shape.epilogue_kind>(arguments, smem_tiles.out);
  prepare();
  smem_tiles.in.finish_prologue(arguments.prologue);
  finish_copies();
  compute(memory, memory + Both::in_size);
  __syncthreads();
  store_outputs<Shape.epilogue_kind>(arguments, smem_tiles.out);
}

/// Calls `add(x, dy, corner)` on the shared tiles of every `step`th tile from `first` on. The
/// corner is that of dy, in space.
template <class Element, auto Shape, class Add>
__forceinline__ void sum_tiles(const GradientArguments& arguments, unsigned first, unsigned step,
                               const ChannelRanges& channels, const Add& add) {
  using Both = SharedTiles<Element, Shape>;
  constexpr int size = Shape.stage.in.size + Shape.stage.out.size;
  constexpr bool overlaps = Shape.stage.buffers == 2;
  auto* memory = shared_memory<Element>();
  const auto tiles_at = [&](unsigned tile, int offset) {
    return Both::at(arguments.x, arguments.dy, arguments.tiling, tile, channels, memory + offset);
  };
  // Either tile may be that of x, and only its shape has the prologue.
  const auto load = [&](unsigned tile, int offset) {
    const Both smem_tiles = tiles_at(tile, offset);
    smem_tiles.in.load(arguments.prologue);
    smem_tiles.out.load(arguments.prologue);
  };
  if constexpr (overlaps) load(first, 0);
  int offset = 0;
#pragma unroll 1
  for (unsigned tile = first; tile < arguments.tiling.count; tile += step) {
    if constexpr (!overlaps) load(tile, 0);
    const Both arrived = tiles_at(tile, offset);
    arrived.in.finish_prologue(arguments.prologue);
    arrived.out.finish_prologue(arguments.prologue);
    finish_copies();
    if constexpr (overlaps) {
      if (tile + step < arguments.tiling.count) load(tile + step, size - offset);
    }
    unsigned rest = tile;
    add(memory + offset, memory + offset + Both::in_size,
        take_space<Shape>(rest, arguments.tiling));
    if constexpr (overlaps) {
      offset = size - offset;
    } else {
      __syncthreads();
    }
  }
  admit_next_kernel();
}

/// A weight of a filter that has one group, or zero unless `present`.
template <class Element, auto Shape>
__forceinline__ float weight_at(const Filter& filter, int out, int in, int tap, bool present) {
  const Index offset = offset_of_weight<Shape>(filter, 0, out, in, tap);
  return Vector<Element, 1>::load(static_cast<const Element*>(filter.data) + offset, present).at[0];
}

/// Finishes a lane's two neighbouring sums of a product, in the output tile.
template <class Element, EpilogueKind Kind>
__forceinline__ void finish_pair(const EpilogueOp<Element, Kind>& epilogue_op, const float* sums,
                                 const ChannelTerms<float>& first,
                                 const ChannelTerms<float>& second, Element* to) {
  constexpr bool has_beta = Kind.has_beta != 0;
  using Pair = Vector<Element, 2>;
  Pair pair{};
  if constexpr (has_beta) pair = Pair::of(load_shared<Pair::bytes>(to));
  pair.at[0] = epilogue_op(sums[0], pair.at[0], first);
  pair.at[1] = epilogue_op(sums[1], pair.at[1], second);
  store_shared<Pair::bytes>(to, activated_bits<Kind.activation>(pair, epilogue_op.slope()));
}

}  // namespace faltung::cuda
