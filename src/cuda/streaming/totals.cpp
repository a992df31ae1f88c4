#include "cuda/streaming/totals.hpp"

#include <fmt/core.h>

#include "cuda/algorithms/algorithms.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// So that a thread loads its moments at once.
int threads_for(Index span) {
  constexpr int most_of_a_thread = 8;
  for (const int threads : {1, 4, warp_size}) {
    if (span <= Index{threads} * most_of_a_thread) return threads;
  }
  return streaming_threads;
}

}  // namespace

MomentTotals::MomentTotals(Gpu& gpu, const MomentLayout& layout, Index groups, TotalKind kind,
                           DType dtype, double epsilon)
    : moment_bytes_(checked_mul(checked_mul(layout.images, layout.channels),
                                checked_mul(layout.slots, sizeof(Moments)))) {
  // Either way, the moments of one result follow each other.
  array_.image_stride = groups > 0 ? layout.channels * layout.slots : layout.slots;
  array_.channel_stride = groups > 0 ? layout.slots : layout.images * layout.slots;
  arguments_.results = groups > 0 ? layout.images * groups : layout.channels;
  arguments_.span = Index(moment_bytes_ / sizeof(Moments)) / arguments_.results;
  arguments_.values = layout.pixels * double(layout.channels) / double(arguments_.results);
  arguments_.kind = kind;
  arguments_.epsilon = epsilon;
  const int threads = threads_for(arguments_.span);
  blocks_ = ceil_div<Index>(arguments_.results, streaming_threads / threads);
  kernel_ = gpu.load({"streaming/totals.cuh",
                      fmt::format("total_moments<{}, {}>", device_type(dtype), threads),
                      "TotalArguments", streaming_threads, 1, 0, true});
}

void MomentTotals::write(const MomentArray& moments, void* first, void* second, Stream stream,
                         GroupStatistics* statistics) const {
  TotalArguments arguments = arguments_;
  arguments.moments = moments.data;
  arguments.first = first;
  arguments.second = static_cast<float*>(second);
  arguments.statistics = statistics;
  kernel_(blocks_, &arguments, stream);
}

void MomentTotals::write(const MomentArray& moments, const Tensors& tensors, Stream stream) const {
  const bool gives_sums = arguments_.kind == TotalKind::sums;
  write(moments, gives_sums ? tensors.sum : tensors.mean,
        gives_sums ? tensors.product_sum : tensors.variance, stream);
}

}  // namespace faltung::cuda
