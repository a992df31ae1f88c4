// The host side of layer_norm_gradient.cuh.
#include <algorithm>

#include "cuda/streaming/streaming.hpp"
#include "cuda/tiling/plans.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// With more, fewer blocks fit the registers.
constexpr int usual_held_channels = 24;
// Longer chains would lose accuracy in f32.
constexpr Index most_pixels_of_a_thread = 512;

LayerGradientShape shape_of(const LayerNormGradient& gradient) {
  const int run =
      std::min({run_along(gradient.x, 1), run_along(gradient.dy, 1), run_along(gradient.dx, 1)});
  const int runs = int(gradient.x.shape[1]) / run;
  const int most_held = std::min(usual_held_channels / run, 6);
  int lanes = 1;
  // Two lanes read a whole sector.
  while (lanes < warp_size && (lanes * most_held < runs || lanes < std::min(runs, 2))) lanes *= 2;
  return {run, lanes, ceil_div(runs, lanes)};
}

}  // namespace

StreamingPass plan_pass(Gpu& gpu, const LayerNormGradient& gradient) {
  const LayerGradientShape shape = shape_of(gradient);
  const auto channels = int(gradient.x.shape[1]);
  const Index pixels = gradient.x.element_count() / channels;
  const int resident = shape.held * shape.run <= usual_held_channels && shape.held <= 6 ? 3 : 2;
  const auto turns = ceil_div<Index>(pixels, layer_gradient_threads / shape.lanes);
  const Index wave = Index{resident} * gpu.limits().multiprocessors;
  const Index blocks = ceil_div(turns, std::min(ceil_div(turns, wave), most_pixels_of_a_thread));
  const MomentTotals totals(gpu, {1, channels, blocks, 1}, 0, TotalKind::sums);
  const Kernel kernel = gpu.load({"streaming/layer_norm_gradient.cuh",
                                  instance_of("layer_norm_gradient", gradient.x.dtype, shape),
                                  "LayerGradientArguments", layer_gradient_threads, resident});
  const NormArguments norm{float(gradient.epsilon), 1, coefficients_of(gradient.scale), {}};
  return {totals.moment_bytes(), [=](Addresses addresses, void* workspace, Stream stream) {
            const auto written = [&](std::size_t from_end) {
              return const_cast<void*>(addresses[addresses.size() - from_end]);
            };
            LayerGradientArguments arguments{addresses[0],
                                             addresses[1],
                                             written(1),
                                             pixels,
                                             channels,
                                             norm,
                                             totals.array_at(workspace)};
            // One that is absent is not read.
            arguments.norm.scale.data = addresses[2];
            kernel(blocks, &arguments, stream);
            totals.write(arguments.moments, written(3), written(2), stream);
          }};
}

}  // namespace faltung::cuda
