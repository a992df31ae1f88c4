// Norms over a pixel's channels. Where they need a copy, a few pixels at a time get it.
#include <algorithm>
#include <array>

#include "cpu/kernels/move.hpp"
#include "cpu/kernels/streams.hpp"
#include "cpu/streaming/streaming.hpp"
#include "problem/checked.hpp"
#include "runtime/threads.hpp"

namespace faltung::cpu {
namespace {

constexpr Index normalized_run = 1024;
constexpr Index least_normalized_for_threads = 1 << 15;

class ChannelNormPass {
 public:
  explicit ChannelNormPass(const ChannelNorm& norm)
      : norm_(norm.norm),
        channels_(norm.x.shape[1]),
        pixels_(norm.x.element_count() / channels_),
        pitch_(round_up<Index>(channels_, line_bytes / sizeof(float))),
        run_pixels_(std::max<Index>(normalized_run / pitch_, 1)),
        element_bytes_(Index(size_of(norm.x.dtype))),
        scale_(coefficients_of(norm.scale)),
        shift_(coefficients_of(norm.shift)),
        function_{.activation = norm.activation, .slope = norm.slope},
        moves_(move_kernels(norm.x.dtype, norm.x.dtype)) {}

  void operator()(Addresses addresses, void* /*workspace*/, Stream /*stream*/) const {
    Channels scales;
    Channels shifts;
    for (Index at = 0; at < pitch_; ++at) {
      const Index channel = std::min(at, channels_ - 1);
      scales[at] = read_stored(addresses[1], scale_.type, channel * scale_.channel_stride, 1);
      shifts[at] = read_stored(addresses[addresses.size() - 2], shift_.type,
                               channel * shift_.channel_stride, 0);
    }
    const auto in_tensor = [&](const void* tensor, Index pixel) {
      return Pointer{static_cast<std::byte*>(const_cast<void*>(tensor)), element_bytes_} +
             pixel * channels_;
    };
    const bool is_large = pixels_ * channels_ >= least_normalized_for_threads;
#pragma omp parallel num_threads(team_size()) if (is_large)
    {
      Channels values;
      std::fill_n(values.begin(), run_pixels_ * pitch_, 0.0F);
      const Pointer own = pointer_to(values);
#pragma omp for schedule(static)
      for (Index first = 0; first < pixels_; first += run_pixels_) {
        const Index count = std::min(run_pixels_, pixels_ - first);
        const Pointer x = in_tensor(addresses.front(), first);
        const Pointer y = in_tensor(addresses.back(), first);
        const bool copies = !needs_no_copy(x, channels_);
        if (copies) moves_.load(x, own, rows_of(count, channels_, pitch_));
        kernels_.normalize_pixels(norm_,
                                  {copies ? own : x,
                                   copies ? own : y,
                                   function_,
                                   {},
                                   pointer_to(scales),
                                   pointer_to(shifts)},
                                  count, pitch_, channels_);
        if (copies) moves_.store(own, y, rows_of(count, pitch_, channels_));
      }
    }
  }

 private:
  struct alignas(line_bytes) Channels : std::array<float, PixelNorm::most_channels> {};

  static Pointer pointer_to(Channels& values) {
    return {reinterpret_cast<std::byte*>(values.data()), sizeof(float)};
  }

  Slab rows_of(Index count, Index from, Index to) const {
    if (from == to) return {Loop{}, Loop{}, {count * channels_, 1, 1}};
    return {Loop{}, {count, from, to}, {channels_, 1, 1}};
  }

  PixelNorm norm_;
  Index channels_;
  Index pixels_;
  Index pitch_;
  Index run_pixels_;
  Index element_bytes_;
  Coefficients scale_;
  Coefficients shift_;
  Epilogue function_;
  MoveKernels moves_;
  StreamKernels kernels_ = stream_kernels();
};

}  // namespace

StreamingPass plan_pass(const ChannelNorm& norm) { return {0, ChannelNormPass(norm)}; }

}  // namespace faltung::cpu
