// Few channels under a window too large for a tile. Some threads share each dot product, and
// leave out the taps in the padding.
#pragma once

#include "cuda/algorithms/dots/arguments.hpp"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/place.cuh"
#include "cuda/device/warp.cuh"

namespace faltung::cuda {

/// The taps of one output that are inside the image, and where they start in each tensor.
struct DotWindow {
  __forceinline__ DotWindow(const DotArguments& arguments, const int (&positions)[3]) {
#pragma unroll
    for (int at = 0; at < dot_axes; ++at) {
      const DotAxis& axis = arguments.axes[at];
      const int position = axis.position == 0   ? positions[0]
                           : axis.position == 1 ? positions[1]
                                                : positions[2];
      const int start = position * axis.stride - axis.pad;
      const int dilation = static_cast<int>(axis.dilation.value);
      const auto taps_before = [&](int place) {
        return place > start
                   ? smaller(quotient(place - start + dilation - 1, axis.dilation), axis.taps)
                   : 0;
      };
      int first = taps_before(0);
      int count = taps_before(axis.size) - first;
      int place = start + first * dilation;
      if (axis.upsample.value > 1 && count > 0) {
        const int skipped = taps_to_whole_place(axis, place);
        count =
            skipped < 0 || skipped >= count ? 0 : quotient(count - skipped - 1, axis.tap_step) + 1;
        first += skipped;
        place = quotient(place + skipped * dilation, axis.upsample);
      }
      taps[at] = count;
      image += place * axis.image_stride;
      filter += first * axis.filter_stride;
      out += position * axis.out_stride;
    }
  }

  static __forceinline__ int quotient(unsigned rest, const Divisor& base) {
    take(rest, base);
    return static_cast<int>(rest);
  }

  /// -1 if no tap meets one.
  static __forceinline__ int taps_to_whole_place(const DotAxis& axis, unsigned place) {
    const int beyond = take(place, axis.upsample);
    if (beyond == 0) return 0;
    // Times the step, it is the missing distance in units of upsample / tap_step.
    unsigned missing = (axis.upsample.value - beyond) * axis.tap_step.value;
    if (take(missing, axis.upsample) != 0) return -1;
    missing *= axis.turn;
    return take(missing, axis.tap_step);
  }

  unsigned taps[dot_axes];
  Index image = 0;
  Index filter = 0;
  Index out = 0;
};

/// Past the last factor, a block repeats that one.
template <class Element, int Count>
struct DotBlock {
  __forceinline__ DotBlock(const DotFactors& factors, int first, Index offset) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      at[i] = static_cast<const Element*>(factors.data) + factors.origin + offset +
              smaller(first + i, factors.count - 1) * factors.stride;
    }
  }

  __forceinline__ auto operator()(int i, Index offset) const {
    return Vector<Element, 1>::load(at[i] + offset).at[0];
  }

  const Element* at[Count];
};

template <class Element, int Images, int Filters>
__forceinline__ void add_window(const DotArguments& arguments, const DotWindow& window,
                                const DotBlock<Element, Images>& images,
                                const DotBlock<Element, Filters>& filters,
                                ComputeType<Element> (&totals)[Images * Filters]) {
  const unsigned thread = threadIdx.x & ((1U << arguments.thread_bits) - 1);
  const unsigned lanes = 1U << arguments.lane_bits;
  const DotAxis& inner = arguments.axes[0];
  const Index image_step = inner.image_step * inner.image_stride;
  const Index filter_step = inner.tap_step.value * inner.filter_stride;
  const unsigned rows = window.taps[0] == 0 ? 0 : window.taps[1] * window.taps[2] * window.taps[3];
#pragma unroll 1
  for (unsigned row = thread >> arguments.lane_bits; row < rows;
       row += 1U << (arguments.thread_bits - arguments.lane_bits)) {
    const unsigned lane = thread & (lanes - 1);
    Index image = lane * image_step;
    Index filter = lane * filter_step;
    unsigned rest = row;
#pragma unroll
    for (int at = 1; at < dot_axes; ++at) {
      const DotAxis& axis = arguments.axes[at];
      if (axis.taps == 1) continue;
      const int tap = at + 1 < dot_axes ? take(rest, window.taps[at]) : static_cast<int>(rest);
      image += tap * axis.image_step * axis.image_stride;
      filter += tap * axis.tap_step.value * axis.filter_stride;
    }
    // Sums of their own for each row keep the chains of additions short.
    ComputeType<Element> sums[Images * Filters] = {};
#pragma unroll 4
    for (unsigned tap = lane; tap < window.taps[0]; tap += lanes) {
#pragma unroll
      for (int i = 0; i < Images * Filters; ++i)
        sums[i] += images(i / Filters, image) * filters(i % Filters, filter);
      image += lanes * image_step;
      filter += lanes * filter_step;
    }
#pragma unroll
    for (int i = 0; i < Images * Filters; ++i) totals[i] += sums[i];
  }
}

/// The first of each `threads` gets their totals.
template <class Real, int Count>
__forceinline__ void add_over_task(Real (&totals)[Count], int threads) {
  __shared__ Real of_warps[dot_threads / warp_size][Count];
#pragma unroll 1
  for (int distance = smaller(threads, warp_size) / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (Real& total : totals) total += __shfl_xor_sync(0xffffffffU, total, distance);
  }
  if (threads <= warp_size) return;
  const unsigned warp = threadIdx.x / warp_size;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (lane_number() == 0) of_warps[warp][i] = totals[i];
  }
  __syncthreads();
#pragma unroll 1
  for (int other = 1; threadIdx.x % threads == 0 && other < threads / warp_size; ++other) {
#pragma unroll
    for (int i = 0; i < Count; ++i) totals[i] += of_warps[warp + other][i];
  }
}

template <class Element, int Images, int Filters>
void dots(const DotArguments& arguments) {
  using Real = ComputeType<Element>;
  constexpr int count = Images * Filters;
  unsigned task =
      blockIdx.x * (dot_threads >> arguments.thread_bits) + (threadIdx.x >> arguments.thread_bits);
  const bool has_task = task < arguments.tasks;
  const int near_group = take(task, arguments.near_groups);
  int positions[3];
#pragma unroll
  for (int at = 2; at >= 0; --at) positions[at] = take(task, arguments.positions[at]);
  const DotWindow window(arguments, positions);
  const int first_filter = take(task, arguments.filters.blocks) * Filters;
  const int first_image = take(task, arguments.images.blocks) * Images;
  const Index group = task + near_group;
  Real totals[count] = {};
  if (has_task) {
    add_window<Element, Images, Filters>(
        arguments, window,
        {arguments.images, first_image, window.image + group * arguments.images.group_stride},
        {arguments.filters, first_filter, window.filter + group * arguments.filters.group_stride},
        totals);
  }
  const int threads = 1 << arguments.thread_bits;
  add_over_task(totals, threads);
  if (!has_task || (threadIdx.x & (threads - 1)) != 0) return;
  auto* const out = static_cast<Element*>(arguments.out) + arguments.out_origin + window.out +
                    group * arguments.out_group_stride;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const int image = first_image + i / Filters;
    const int filter = first_filter + i % Filters;
    if (image >= arguments.images.count || filter >= arguments.filters.count) continue;
    const auto* bias = static_cast<const Element*>(arguments.bias);
    if (bias != nullptr) bias += (group * arguments.filters.count + filter) * arguments.bias_stride;
    finish(arguments.epilogue, totals[i], bias,
           out[image * arguments.images.out_stride + filter * arguments.filters.out_stride]);
  }
}

}  // namespace faltung::cuda
