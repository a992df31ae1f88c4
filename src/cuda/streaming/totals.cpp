#include "cuda/streaming/totals.hpp"

#include <fmt/core.h>

#include "cuda/algorithms/algorithms.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {

MomentTotals::MomentTotals(Gpu& gpu, const MomentLayout& layout, Index groups, DType dtype,
                           double epsilon)
    : moment_bytes_(checked_mul(checked_mul(layout.images, layout.channels),
                                checked_mul(layout.slots, sizeof(Moments)))) {
  constexpr Index most_moments_for_a_warp = 256;
  const Index group_channels = groups > 0 ? layout.channels / groups : 1;
  arguments_.results = groups > 0 ? layout.images * groups : layout.channels;
  arguments_.span = group_channels * layout.slots;
  arguments_.spans = groups > 0 ? 1 : layout.images;
  arguments_.values = double(group_channels * arguments_.spans) * layout.pixels;
  arguments_.epsilon = epsilon;
  const bool takes_blocks = arguments_.span * arguments_.spans > most_moments_for_a_warp;
  blocks_ = ceil_div<Index>(arguments_.results, takes_blocks ? 1 : streaming_threads / warp_size);
  kernel_ = gpu.load({"streaming/totals.cuh",
                      fmt::format("total_moments<{}, {}>", device_type(dtype), takes_blocks),
                      "TotalArguments", streaming_threads, 1, 0, true});
}

void MomentTotals::write(const Moments* moments, void* means, void* variances, Stream stream,
                         GroupStatistics* statistics) const {
  TotalArguments arguments = arguments_;
  arguments.moments = moments;
  arguments.means = means;
  arguments.variances = static_cast<float*>(variances);
  arguments.statistics = statistics;
  kernel_(blocks_, &arguments, stream);
}

}  // namespace faltung::cuda
