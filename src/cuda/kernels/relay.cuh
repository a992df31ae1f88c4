// The frame of the dense kernels: some teams fill a ring of boxes, and the others empty it.
#pragma once

#include "cuda/kernels/box.cuh"
#include "cuda/kernels/dense.hpp"
#include "cuda/kernels/ring.cuh"

namespace faltung::cuda {

/// One thread's place in the ring. Each buffer has `Size` elements.
template <class Element, DenseShape Shape, int Size>
class Relay {
  static constexpr int buffers = Shape.buffers;

 public:
  /// Runs `load(relay)` or `compute(relay, team)`. The buffers start as zeros.
  template <class Load, class Compute>
  static __forceinline__ void run(const Load& load, const Compute& compute) {
    constexpr DenseShape shape = Shape;
    Ring<buffers>::begin(shape.loaders(), shape.teams);
    constexpr int run = 16 / sizeof(Element);
    for (unsigned at = threadIdx.x * run; at < buffers * Size; at += shape.threads() * run)
      store_shared<16>(buffer(0) + at, {});
    publish_to_products();
    __syncthreads();
    Relay relay;
    const int team = team_number() - shape.loaders();
    if (team < 0) {
      give_up_registers<Shape.loader_registers()>();
      load(relay);
    } else {
      take_registers<Shape.team_registers()>();
      compute(relay, team);
    }
  }

  static __forceinline__ Element* memory_after_buffers() { return buffer(buffers); }

  template <class Write>
  __forceinline__ void fill(const Write& write) {
    write(buffer(ring_.await_empty()));
    finish_own_copies();
    publish_to_products();
    ring_.mark_full();
  }

  /// No product may still run when `read` returns.
  template <class Read>
  __forceinline__ void drain(const Read& read) {
    read(buffer(ring_.await_full()));
    ring_.mark_empty();
  }

 private:
  static __forceinline__ Element* buffer(unsigned slot) {
    return shared_memory<Element>() + barrier_bytes / sizeof(Element) + slot * Size;
  }

  Ring<buffers> ring_;
};

/// Where a tile's two boxes start, but for their channels.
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
