// A streaming thread's part of an image.
#pragma once

#include "cuda/device/element.cuh"
#include "cuda/device/place.cuh"
#include "cuda/streaming/arguments.hpp"

namespace faltung::cuda {

/// One run of channels, in every `rows`th pixel of the block's slice.
template <int Run>
struct Strip {
  __forceinline__ explicit Strip(const PixelWalk& walk) : image(blockIdx.x), row(threadIdx.x) {
    first_channel = take(image, walk.channel_tiles) * walk.lanes * Run;
    slice = take(image, walk.slices);
    channel = first_channel + take(row, walk.lanes) * Run;
    const Index first = Index{slice} * walk.slice_pixels;
    const Index left = walk.pixels - first;
    const int pixels = left < walk.slice_pixels ? static_cast<int>(left) : walk.slice_pixels;
    const bool is_active = row < walk.rows && channel < walk.channels;
    count = is_active ? parts_of(pixels - static_cast<int>(row), walk.rows) : 0;
    first_pixel = static_cast<unsigned>(first) + row;
    offset = (image * walk.pixels + first + row) * walk.channels + channel;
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
  /// In elements.
  Index offset;
  Index step;
};

}  // namespace faltung::cuda
