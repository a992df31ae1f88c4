// The host side of channel_norm.cuh.
#include <algorithm>

#include "cuda/streaming/arguments.hpp"
#include "cuda/streaming/streaming.hpp"
#include "cuda/tiling/plans.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// A few loads in flight hide the wait for memory, and many take too many registers.
constexpr int usual_held_runs = 4;
constexpr int most_held_runs = 8;
// A block's rounds repay reading the coefficients, and many blocks balance the load.
constexpr Index most_norm_rounds = 8;
constexpr Index norm_blocks_per_multiprocessor = 16;

ChannelNormShape shape_of(const ChannelNorm& norm) {
  const int run = std::min(run_along(norm.x, 1), run_along(norm.y, 1));
  const int runs = int(norm.x.shape[1]) / run;
  int lanes = 1;
  // Two lanes read a whole sector.
  while (lanes < warp_size && (lanes * usual_held_runs < runs || lanes < std::min(runs, 2)))
    lanes *= 2;
  const int held = ceil_div(runs, lanes);
  return {run, lanes, held <= most_held_runs ? held : 0, int(norm.norm.kind), int(norm.activation)};
}

}  // namespace

StreamingPass plan_pass(Gpu& gpu, const ChannelNorm& norm) {
  const ChannelNormShape shape = shape_of(norm);
  const Index pixels = norm.x.element_count() / norm.x.shape[1];
  const auto turns = ceil_div<Index>(pixels, streaming_threads / shape.lanes);
  const Index rounds =
      std::clamp<Index>(turns / (norm_blocks_per_multiprocessor * gpu.limits().multiprocessors), 1,
                        shape.held > 0 ? most_norm_rounds : 1);
  const Index blocks = ceil_div(turns, rounds);
  if (blocks > Gpu::most_blocks)
    reject("x has shape {}, expected a smaller one", to_string(norm.x.shape));
  const ChannelNormArguments planned{nullptr,
                                     nullptr,
                                     pixels,
                                     int(norm.x.shape[1]),
                                     int(rounds),
                                     {float(norm.norm.epsilon), float(norm.norm.factor),
                                      coefficients_of(norm.scale), coefficients_of(norm.shift)},
                                     float(norm.slope)};
  const Kernel kernel =
      gpu.load({"streaming/channel_norm.cuh", instance_of("channel_norm", norm.x.dtype, shape),
                "ChannelNormArguments", streaming_threads, shape.held <= usual_held_runs ? 3 : 2});
  return {0, [=](Addresses addresses, void* /*workspace*/, Stream stream) {
            ChannelNormArguments arguments = planned;
            arguments.x = addresses.front();
            arguments.y = const_cast<void*>(addresses.back());
            // One that is absent is not read.
            arguments.norm.scale.data = addresses[1];
            arguments.norm.shift.data = addresses[addresses.size() - 2];
            kernel(blocks, &arguments, stream);
          }};
}

}  // namespace faltung::cuda
