#include "cuda/streaming/pixel_walk.hpp"

#include <algorithm>

#include "cuda/tiling/correlation.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {

WalkLaunch walk_over(const Gpu& gpu, const TensorDesc& x, int run, const StripSizes& sizes) {
  const Index images = x.shape[0];
  const auto channels = int(x.shape[1]);
  const Index pixels = x.element_count() / images / channels;
  const int tiles = ceil_div(channels / run, warp_size);
  const int lanes = ceil_div(channels / run, tiles);
  const int rows = streaming_threads / lanes;
  const Index wanted_slices = std::max<Index>(
      1, Index{sizes.blocks_per_multiprocessor} * gpu.limits().multiprocessors / (images * tiles));
  const Index strip = std::clamp(ceil_div(pixels, wanted_slices * rows), sizes.least, sizes.most);
  const Index slices = ceil_div(pixels, strip * rows);
  const Index blocks = checked_mul(images * tiles, slices);
  if (blocks > Gpu::most_blocks)
    reject("x has shape {}, expected a smaller one", to_string(x.shape));
  const auto even_slice = int(round_up<Index>(ceil_div(pixels, slices), rows));
  return {{channels, lanes, rows, even_slice, divisor_of(tiles), divisor_of(slices), pixels},
          blocks};
}

}  // namespace faltung::cuda
