// What the streaming kernels share: a thread's part of an image, and values of any stored type.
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
  /// In elements.
  Index offset;
  Index step;
};

/// It does not branch, so that the loads of several values overlap.
__forceinline__ float read_stored(const void* data, StoredAs type, Index at, float fallback) {
  const bool is_half = type > StoredAs::f32;
  const Bits<4> word = load_global<4>(static_cast<const float*>(data) + at, type == StoredAs::f32);
  const Bits<2> half = load_global<2>(static_cast<const Float16*>(data) + at, is_half);
  const float narrow = type == StoredAs::f16 ? Vector<Float16, 1>::of(half).at[0]
                                             : Vector<BFloat16, 1>::of(half).at[0];
  if (is_half) return narrow;
  return type == StoredAs::f32 ? __uint_as_float(word.at[0]) : fallback;
}

}  // namespace faltung::cuda
