// Shares packed nhwc images out among threads. A task takes a slice of one image in runs of whole
// pixels, which stay in the first cache beside a coefficient or a sum for each of their values.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/kernels/move.hpp"
#include "cpu/kernels/streams.hpp"
#include "faltung/tensor.hpp"
#include "problem/checked.hpp"
#include "runtime/threads.hpp"

namespace faltung::cpu {

inline constexpr Index streamed_run = 1024;
/// The cuts do not depend on the threads, so neither do the results.
inline constexpr Index runs_per_slice = 64;
/// Smaller images are cut finer, so that many threads have work.
inline constexpr Index least_slices = 16;
inline constexpr Index least_values_for_threads = 1 << 15;

struct alignas(line_bytes) Floats : std::array<float, streamed_run> {};

/// Of values and of their squares. In f64 their difference keeps the variance.
struct Moments {
  double sum = 0;
  double squares = 0;
};

struct Slice {
  Index image;
  Index number;
  Range channels;
  Range pixels;
};

class ImageWalk {
 public:
  /// Where the cuts cannot change the results, they may follow the `threads`.
  explicit ImageWalk(const TensorDesc& x, Index threads = 1)
      : images(x.shape[0]),
        channels(x.shape[1]),
        pixels(x.element_count() / images / channels),
        run_pixels(std::clamp<Index>(streamed_run / channels, 1, pixels)),
        slices(ceil_div(pixels, run_pixels * runs_per_slice)),
        element_bytes_(Index(size_of(x.dtype))),
        moves_(move_kernels(x.dtype, x.dtype)) {
    // Two threads then find the halves that they have written.
    if (channels * pixels >= least_values_for_threads && pixels > 1) slices += slices % 2;
    const Index values = channels * pixels;
    while (images * slices < least_slices && values / slices > least_values_for_threads &&
           2 * slices <= pixels)
      slices *= 2;
    slices = std::max(slices, std::min({threads / images, pixels, values / (4 * streamed_run)}));
  }

  template <class Work>
  void for_each_slice(const Work& work) const {
    const Index tiles = ceil_div(channels, streamed_run);
    const auto width = round_up<Index>(ceil_div(channels, tiles), line_bytes / sizeof(float));
    const bool is_large = images * channels * pixels >= least_values_for_threads;
#pragma omp parallel for schedule(static) num_threads(team_size()) if (is_large)
    for (Index task = 0; task < images * slices * tiles; ++task) {
      const Index channel = task % tiles * width;
      const Index number = task / tiles % slices;
      const Index first = number * ceil_div(pixels, slices);
      work(Slice{task / tiles / slices,
                 number,
                 {channel, std::min(width, channels - channel)},
                 {first, std::clamp<Index>(pixels - first, 0, ceil_div(pixels, slices))}});
    }
  }

  /// Calls `use(from, to, count)` with each run of x and of y, if any, or with a copy for both.
  template <class Use>
  void for_each_run(const Slice& slice, const void* x, const void* y, const Use& use) const {
    Floats values{};
    const Pointer copy = pointer_to(values);
    for (Index done = 0; done < slice.pixels.count; done += run_pixels) {
      const Index offset =
          (slice.image * pixels + slice.pixels.first + done) * channels + slice.channels.first;
      const Index count = std::min(run_pixels, slice.pixels.count - done) * slice.channels.count;
      const Pointer from = in_tensor(x, offset);
      const Pointer to = y == nullptr ? Pointer() : in_tensor(y, offset);
      if (needs_no_copy(from, count)) {
        use(from, to, count);
      } else {
        const Slab row{Loop{}, Loop{}, {count, 1, 1}};
        moves_.load(from, copy, row);
        use(copy, copy, count);
        if (y != nullptr) moves_.store(copy, to, row);
      }
    }
  }

  static Pointer pointer_to(Floats& values) {
    return {reinterpret_cast<std::byte*>(values.data()), sizeof(float)};
  }

  Index images;
  Index channels;
  Index pixels;
  Index run_pixels;
  Index slices;

 private:
  Pointer in_tensor(const void* tensor, Index offset) const {
    return Pointer{static_cast<std::byte*>(const_cast<void*>(tensor)), element_bytes_} + offset;
  }

  Index element_bytes_;
  MoveKernels moves_;
};

}  // namespace faltung::cpu
