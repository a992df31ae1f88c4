// A streaming thread's part of an image.
#pragma once

#include "cuda/device/element.cuh"
#include "cuda/device/place.cuh"
#include "cuda/streaming/arguments.hpp"

namespace faltung::cuda {

/// One run of channels, in every `rows`th pixel of the block's slice.
template <int Run>
struct Strip {
  __forceinline__ explicit Strip(const PixelWalk& walk, unsigned block = blockIdx.x)
      : image(block), row(threadIdx.x) {
    first_channel = take(image, walk.channel_tiles) * walk.lanes * Run;
    slice = take(image, walk.slices);
    channel = first_channel + take(row, walk.lanes) * Run;
    const Index first = Index{slice} * walk.slice_pixels;
    const Index left = walk.pixels - first;
    const int pixels = left < walk.slice_pixels ? static_cast<int>(left) : walk.slice_pixels;
    const bool is_active = row < walk.rows && channel < walk.channels;
    count = is_active ? parts_of(pixels - static_cast<int>(row), walk.rows) : 0;
    first_pixel = static_cast<unsigned>(first) + row;
    pixel = image * walk.pixels + first + row;
    offset = pixel * walk.channels + channel;
    step = Index{walk.rows} * walk.channels;
  }

  unsigned image;
  unsigned row;
  int slice;
  /// The block's, and this thread's.
  int first_channel;
  int channel;
  int count;
  /// In its image, if that has fewer than 2^31.
  unsigned first_pixel;
  /// The same in the batch.
  Index pixel;
  /// In elements.
  Index offset;
  Index step;
};

/// Each thread has put two sums for each channel of its run into `rows`. `leave(channel, total)`
/// gets those of the block.
template <class Pair, int Run, class Leave>
__forceinline__ void add_over_strips(const Pair (&rows)[Run][streaming_threads],
                                     const PixelWalk& walk, const Strip<Run>& strip,
                                     const Leave& leave) {
  __syncthreads();
  unsigned place = threadIdx.x;
  const int lane = take(place, walk.lanes);
  const int channel = strip.first_channel + lane * Run + static_cast<int>(place);
  if (place >= Run || channel >= walk.channels) return;
  Moments total{};
  for (int row = 0; row < walk.rows; ++row) {
    const auto [sum, squares] = rows[place][row * walk.lanes + lane];
    total = {total.sum + sum, total.squares + squares};
  }
  leave(channel, total);
}

}  // namespace faltung::cuda
