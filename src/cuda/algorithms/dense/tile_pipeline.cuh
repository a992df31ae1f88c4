// Warp specialisation for the dense kernels: producer warpgroups load tiles, and consumers
// multiply.
#pragma once

#include "cuda/algorithms/dense/shape.hpp"
#include "cuda/device/pipeline.cuh"
#include "cuda/device/shared_tile.cuh"

namespace faltung::cuda {

/// One thread's place in the pipeline. Each buffer has `Size` elements. With `Alternates`, the
/// producer warpgroups fill whole buffers in turn, so that one works while the other waits.
template <class Element, DenseShape Shape, int Size, bool Alternates = false>
class TilePipeline {
  static constexpr int buffers = Shape.buffers;

 public:
  /// Runs `load(pipeline)` or `compute(pipeline, warpgroup)`. The buffers start as zeros.
  template <class Load, class Compute>
  static __forceinline__ void run(const Load& load, const Compute& compute) {
    constexpr DenseShape shape = Shape;
    Pipeline<buffers>::begin(Alternates ? 1 : shape.producers(), shape.warpgroups);
    constexpr int run = 16 / sizeof(Element);
    for (unsigned at = threadIdx.x * run; at < buffers * Size; at += shape.threads() * run)
      store_shared<16>(buffer(0) + at, {});
    publish_to_products();
    __syncthreads();
    TilePipeline pipeline;
    const int warpgroup = warpgroup_number() - shape.producers();
    if (warpgroup < 0) {
      give_up_registers<Shape.producer_registers()>();
      pipeline.turn_ = warpgroup + shape.producers();
      load(pipeline);
    } else {
      take_registers<Shape.consumer_registers()>();
      compute(pipeline, warpgroup);
    }
  }

  static __forceinline__ Element* memory_after_buffers() { return buffer(buffers); }

  template <class Write>
  __forceinline__ void fill(const Write& write) {
    if constexpr (Alternates && Shape.producers() > 1) {
      turn_ ^= 1;
      if (turn_ == 0) return stages_.skip();
    }
    write(buffer(stages_.producer_acquire()));
    finish_own_copies();
    publish_to_products();
    stages_.producer_commit();
  }

  /// No product may still run when `read` returns.
  template <class Read>
  __forceinline__ void drain(const Read& read) {
    read(buffer(stages_.consumer_wait()));
    stages_.consumer_release();
  }

 private:
  static __forceinline__ Element* buffer(unsigned slot) {
    return shared_memory<Element>() + barrier_bytes / sizeof(Element) + slot * Size;
  }

  Pipeline<buffers> stages_;
  int turn_ = 0;
};

/// Where a tile's inputs and outputs start, but for their channels.
template <DenseShape Shape>
struct Corners {
  __forceinline__ Corners(unsigned tile, const Tiling& tiling)
      : out(take_space<Shape>(tile, tiling)) {
    constexpr DenseShape shape = Shape;
    out.image = static_cast<int>(tile) * shape.out.images;
    in = inputs_under<Shape>(out, tiling);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) in.space[axis] += shape.in.fronts[axis];
  }

  Place out;
  Place in;
};

}  // namespace faltung::cuda
