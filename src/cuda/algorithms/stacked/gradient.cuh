// The filter gradient of volumes with few channels on Hopper. As in `dense`, the products sum over
// pixels and their rows are input channels under a tap, but only under those within a plane. Their
// columns are the output channels of all planes of dy that meet that plane of x.
#pragma once

#include "cuda/algorithms/dense/gradient.cuh"
#include "cuda/algorithms/stacked/shape.hpp"

namespace faltung::cuda {

/// One warp's sums. Its rows come in eights, each 8 input channels under one tap.
template <class Element, StackedShape Shape, int Products>
class StackedGradient {
  static constexpr int outputs = Shape.plane.columns;
  static constexpr int taps = Shape.plane.taps();
  static constexpr int eights = Shape.gradient_eights();
  static constexpr int width = Shape.plane.axes[2].tile;
  static constexpr int steps = Shape.plane.axes[1].tile * width / 16;
  static constexpr int chunk_bytes = Shape.plane.out.chunk_pitch * sizeof(Element);

 public:
  /// `zeros` are 16 bytes of them.
  __forceinline__ StackedGradient(int first_eight, const Element* zeros)
      : first_eight_(first_eight), zeros_(zeros) {
    constexpr DenseShape plane = Shape.plane;
#pragma unroll
    for (int i = 0; i < Products; ++i) {
      unsigned rest = smaller(first_eight + 2 * i + lane_number() / 8 % 2, eights - 1);
      const Place pixel = own_pixel(0);
      const int column = plane.axes[2].position(pixel.space[2], take(rest, plane.axes[2].taps));
      const int row = plane.axes[1].position(pixel.space[1], take(rest, plane.axes[1].taps));
      offsets_[i] =
          row * plane.in.pitches[1] + column * plane.in.pitches[2] + plane.in.in_chunks(rest * 8);
    }
    pin_all();
  }

  /// Those of the planes that dy lacks are no terms, and must not meet a NaN in x. Products of
  /// fewer columns would make the compiler wait for each, so their sums are put back instead.
  template <class HasPlane>
  __forceinline__ void add_plane(const HasPlane& has_plane, const Element* x, const Element* dy,
                                 const Remainder<Shape.plane>& left) {
    constexpr int count = outputs / 2;
    volatile float kept[Shape.taps][Products * count];
    const auto for_each_outside = [&](const auto& use) {
      // Without this branch, loads that no lane makes would take a fifth of shared memory's time.
      if (has_plane(0) && has_plane(Shape.taps - 1)) [[likely]]
        return;
#pragma unroll
      for (int tap = 0; tap < Shape.taps; ++tap) {
        if (has_plane(tap)) continue;
#pragma unroll
        for (int i = 0; i < Products * count; ++i)
          use(kept[tap][i], sums_[i / count].at[(tap * count + i % count) / 4][i % 4]);
      }
    };
    for_each_outside([](volatile float& copy, float sum) { copy = sum; });
    multiply(x, dy, left);
    for_each_outside([](const volatile float& copy, float& sum) { sum = copy; });
  }

  __forceinline__ void leave(const Partials& partials, const Slices<Shape.plane>& slices) const {
    const Filter& filter = partials.weights;
    const int lane = lane_number();
#pragma unroll
    for (int row = 0; row < 2 * Products; ++row) {
      const int eight = first_eight_ + row;
      const int in = slices.first_in + eight / taps * 8 + lane / 4;
      if (eight >= eights || in >= slices.fan_in) continue;
      const int out = slices.first_out + lane % 4 * 2;
      const Index first = offset_of_weight<Shape.plane>(filter, 0, out, in, eight % taps);
#pragma unroll
      for (int i = 0; i < Shape.columns() / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (out + column % outputs >= slices.fan_out) continue;
        const Index offset = first + column % outputs * filter.strides.outer +
                             (Shape.taps - 1 - column / outputs) * filter.strides.space[0];
        static_cast<float*>(
            const_cast<void*>(filter.data))[slices.split * partials.stride + offset] =
            sums_[row / 2].at[i / 2][row % 2 * 2 + i % 2];
      }
    }
  }

 private:
  __forceinline__ void multiply(const Element* x, const Element* dy,
                                const Remainder<Shape.plane>& left) {
    const Squares squares(dy, 8 * 16, chunk_bytes);
    const auto fetch = [&](int asked, int product) {
      constexpr DenseShape plane = Shape.plane;
      const unsigned step = smaller(asked, steps - 1);
      const unsigned start =
          step * 16 / width * plane.in.pitches[1] + step * 16 % width * plane.in.pitches[2];
      return load_matrices<4, true>(left.has(own_pixel(step)) ? x + start + offsets_[product]
                                                              : zeros_);
    };
    pin_all();
    run_products<steps, Products, Shape.plane.operand_slots(Products, Shape.columns())>(
        fetch, [&](int step, int product, const Bits<16>& operand) {
          start_product<Element, Shape.columns(), true>(sums_[product], operand, squares,
                                                        step * 16 * 16);
        });
    pin_all();
  }

  /// The one whose address this lane names.
  static __forceinline__ Place own_pixel(unsigned step) {
    const unsigned pixel = step * 16 + lane_number() % 8 + lane_number() / 16 * 8;
    return {0, 0, {0, static_cast<int>(pixel / width), static_cast<int>(pixel % width)}};
  }

  __forceinline__ void pin_all() {
#pragma unroll
    for (WgmmaSums& sums : sums_) pin<Shape.columns()>(sums);
  }

  int first_eight_;
  const Element* zeros_;
  int offsets_[Products];
  WgmmaSums sums_[Products];
};

template <class Element, StackedShape Shape, int Products, class Tiles>
__forceinline__ void sum_stacked_tiles(const GradientArguments& arguments, Tiles& pipeline,
                                       int warpgroup) {
  constexpr StackedShape shape = Shape;
  const Tiling& tiling = arguments.tiling;
  Element* const zeros = Tiles::memory_after_buffers() + threadIdx.x / warp_size * 8;
  if (lane_number() == 0) store_shared<16>(zeros, {});
  __syncwarp();
  const auto warp = static_cast<int>(threadIdx.x / warp_size % 4);
  StackedGradient<Element, Shape, Products> gradient(
      8 * shape.plane.products * warpgroup + 2 * Products * warp, zeros);
#pragma unroll 1
  for (unsigned tile = Slices<Shape.plane>(arguments).split; tile < tiling.count;
       tile += arguments.partials.count) {
    unsigned rest = tile;
    const Place corner = take_space<Shape.plane>(rest, tiling);
    const Remainder<Shape.plane> left(arguments.dy, corner);
    const int planes = smaller(shape.plane.axes[0].tile, arguments.x.space[0] - corner.space[0]);
    pipeline.drain([&](const Element* x) __attribute__((always_inline)) {
      constexpr int x_pitch = Shape.plane.in.pitches[0];
      constexpr int dy_pitch = Shape.plane.out.pitches[0];
      const Element* dy = x + int{Shape.plane.in.size};
#pragma unroll 1
      for (int plane = 0; plane < planes; ++plane, x += x_pitch, dy += dy_pitch) {
        const int first = corner.space[0] + plane + tiling.pad[0] - (shape.taps - 1);
        gradient.add_plane([&](int tap) { return is_inside(first + tap, arguments.dy.space[0]); },
                           x, dy, left);
      }
    });
  }
  admit_next_kernel();
  gradient.leave(arguments.partials, Slices<Shape.plane>(arguments));
}

/// Its tiles count the planes of x. It always writes partials.
template <class Element, StackedShape Shape>
void stacked_gradient(const GradientArguments& arguments) {
  constexpr int x_size = Shape.plane.in.size;
  using Tiles = TilePipeline<Element, Shape.plane, x_size + Shape.plane.out.size>;
  const auto load = [&](Tiles& pipeline) {
    constexpr int threads = Shape.plane.producers() * warpgroup_threads;
    const Tiling& tiling = arguments.tiling;
    const Slices<Shape.plane> slices(arguments);
#pragma unroll 1
    for (unsigned tile = slices.split; tile < tiling.count; tile += arguments.partials.count) {
      Corners<Shape.plane> corners(tile, tiling);
      corners.in.space[0] = corners.out.space[0];
      corners.out.space[0] += tiling.pad[0] - (Shape.taps - 1);
      corners.in.channel = slices.first_in;
      corners.out.channel = slices.first_out;
      pipeline.fill([&](Element* buffer) {
        const TileMover<Element, Shape.plane.in, threads> x(arguments.x, corners.in, slices.fan_in,
                                                            buffer);
        x.load(arguments.prologue);
        TileMover<Element, Shape.plane.out, threads>(arguments.dy, corners.out, slices.fan_out,
                                                     buffer + x_size)
            .load();
        x.finish_prologue(arguments.prologue);
      });
    }
  };
  const auto compute = [&](Tiles& pipeline, int warpgroup) {
    constexpr int products = Shape.plane.products;
    constexpr int last_products = Shape.last_gradient_products();
    if (products == last_products || warpgroup + 1 < Shape.plane.warpgroups) {
      sum_stacked_tiles<Element, Shape, products>(arguments, pipeline, warpgroup);
    } else if constexpr (products != last_products) {
      sum_stacked_tiles<Element, Shape, last_products>(arguments, pipeline, warpgroup);
    }
  };
  Tiles::run(load, compute);
}

}  // namespace faltung::cuda
