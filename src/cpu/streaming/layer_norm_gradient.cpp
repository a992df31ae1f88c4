// The gradients of a layer norm. A task takes some pixels, one at a time.
#include <algorithm>

#include "cpu/kernels/norm_gradients.hpp"
#include "cpu/streaming/image_walk.hpp"
#include "cpu/streaming/streaming.hpp"

namespace faltung::cpu {
namespace {

static_assert(LayerNormGradient::most_channels <= streamed_run);

// Longer chains would lose accuracy in f32.
constexpr Index pixels_per_gradient_task = 256;

// The workspace holds both sums, by task.
class LayerNormGradientPlan {
 public:
  explicit LayerNormGradientPlan(const LayerNormGradient& gradient)
      : channels_(gradient.x.shape[1]),
        pixels_(gradient.x.element_count() / channels_),
        tasks_(ceil_div(pixels_, pixels_per_gradient_task)),
        element_bytes_(Index(size_of(gradient.x.dtype))),
        epsilon_(float(gradient.epsilon)),
        scale_(coefficients_of(gradient.scale)),
        moves_(move_kernels(gradient.x.dtype, gradient.x.dtype)) {}

  std::size_t workspace_bytes() const {
    return checked_mul(tasks_, 2 * channels_ * Index(sizeof(float)));
  }

  void operator()(Addresses addresses, void* workspace, Stream /*stream*/) const {
    Floats scales{};
    for (Index at = 0; at < channels_; ++at)
      scales[at] = read_stored(addresses[2], scale_.type, at * scale_.channel_stride, 1);
    auto* const partials = static_cast<float*>(workspace);
    const bool is_large = pixels_ * channels_ >= least_values_for_threads;
#pragma omp parallel for schedule(static) num_threads(team_size()) if (is_large)
    for (Index task = 0; task < tasks_; ++task)
      run_task(task, addresses, scales, partials + task * 2 * channels_);
    for (Index at = 0; at < 2 * channels_; ++at) {
      double total = 0;
      for (Index task = 0; task < tasks_; ++task) total += partials[task * 2 * channels_ + at];
      void* const to = const_cast<void*>(addresses[addresses.size() - 3 + at / channels_]);
      static_cast<float*>(to)[at % channels_] = float(total);
    }
  }

 private:
  void run_task(Index task, Addresses addresses, const Floats& scales, float* partials) const {
    Floats x{};
    Floats dy{};
    Floats scale_sums{};
    Floats shift_sums{};
    const Slab row{Loop{}, Loop{}, {channels_, 1, 1}};
    const Index end = std::min(pixels_, (task + 1) * pixels_per_gradient_task);
    for (Index pixel = task * pixels_per_gradient_task; pixel < end; ++pixel) {
      const auto in_tensor = [&](const void* tensor) {
        return Pointer{static_cast<std::byte*>(const_cast<void*>(tensor)), element_bytes_} +
               pixel * channels_;
      };
      moves_.load(in_tensor(addresses[0]), ImageWalk::pointer_to(x), row);
      moves_.load(in_tensor(addresses[1]), ImageWalk::pointer_to(dy), row);
      kernels_.differentiate_pixel(
          {x.data(), dy.data(), scales.data(), scale_sums.data(), shift_sums.data(), epsilon_},
          channels_);
      moves_.store(ImageWalk::pointer_to(dy), in_tensor(addresses.back()), row);
    }
    std::copy_n(scale_sums.begin(), channels_, partials);
    std::copy_n(shift_sums.begin(), channels_, partials + channels_);
  }

  Index channels_;
  Index pixels_;
  Index tasks_;
  Index element_bytes_;
  float epsilon_;
  Coefficients scale_;
  MoveKernels moves_;
  NormGradientKernels kernels_ = norm_gradient_kernels();
};

}  // namespace

StreamingPass plan_pass(const LayerNormGradient& gradient) {
  const LayerNormGradientPlan plan(gradient);
  return {plan.workspace_bytes(), plan};
}

}  // namespace faltung::cpu
