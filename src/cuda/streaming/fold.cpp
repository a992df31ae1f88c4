// The host side of fold.cuh.
#include <fmt/core.h>

#include <algorithm>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/streaming/arguments.hpp"
#include "cuda/streaming/streaming.hpp"
#include "cuda/tiling/correlation.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung::cuda {
namespace {

static_assert(most_fold_terms == Folding::most_terms);

// A block first waits for its channels' terms, which this many runs repay.
constexpr int least_runs_per_block = 2 * streaming_threads;

bool lies_in_runs(const FoldGeometry& geometry, const FoldStrides& strides,
                  const TensorDesc& desc) {
  const std::array others{geometry.inputs, strides.group,   strides.output,
                          strides.taps[0], strides.taps[1], strides.taps[2]};
  return strides.input == 1 && desc.alignment >= TensorDesc::full_alignment &&
         std::ranges::all_of(others, [](int count) { return count % fold_run == 0; });
}

bool is_flat(const Folding& folding) {
  constexpr Index most_row = 1 << 20;
  const auto is_channels_last = [](const TensorDesc& desc) {
    return is_packed(desc, Layout::nhwc) && desc.alignment >= TensorDesc::full_alignment;
  };
  const Index row = folding.w.element_count() / folding.w.shape[0];
  return !folding.is_transposed && std::ranges::max(folding.upsample) == 1 && row <= most_row &&
         row % fold_run == 0 && is_channels_last(folding.w) &&
         (folding.leaves_filter || is_channels_last(folding.folded));
}

FoldJob job_of(const Folding& folding) {
  FoldJob job{};
  std::ranges::transform(folding.terms, job.terms, fold_term_of);
  job.term_count = int(folding.terms.size());
  const FoldGeometry& geometry = job.geometry = fold_geometry_of(folding);
  job.has_runs = lies_in_runs(geometry, geometry.to, folding.folded);
  job.reads_runs = lies_in_runs(geometry, geometry.from, folding.w);
  int runs = geometry.inputs / (job.has_runs ? fold_run : 1);
  job.runs = divisor_of(runs);
  for (int axis = 0; axis < 3; ++axis) {
    job.taps[axis] = divisor_of(geometry.folded_taps(axis));
    runs *= geometry.folded_taps(axis);
  }
  job.is_flat = is_flat(folding);
  if (job.is_flat) runs = int(folding.w.element_count() / geometry.channels / fold_run);
  job.row_runs = divisor_of(runs);
  const int rows =
      job.is_flat ? fold_loads * streaming_threads / runs : ceil_div(least_runs_per_block, runs);
  job.rows = std::clamp(rows, 1, streaming_threads);
  return job;
}

struct FoldLaunch {
  /// Takes its addresses off the front of `rest`.
  void run(Addresses& rest, Stream stream) const {
    const auto next = [&] { return const_cast<void*>(std::exchange(rest, rest.subspan(1))[0]); };
    FoldArguments filled = arguments;
    for (FoldJob& job : std::span(filled.jobs).first(jobs)) {
      job.w = next();
      for (FoldTerm& term : job.terms) {
        if (term.type != StoredAs::absent) term.values = next();
      }
      job.folded = next();
      job.bias = next();
    }
    kernel(blocks, &filled, stream);
  }

  std::string function;
  Kernel kernel;
  FoldArguments arguments = {};
  int jobs = 0;
  unsigned blocks = 0;
};

}  // namespace

StreamingPass plan_pass(Gpu& gpu, const std::vector<Folding>& foldings) {
  constexpr unsigned most_blocks_before_a_job = 1U << 30U;
  std::vector<FoldLaunch> launches;
  for (const Folding& folding : foldings) {
    const std::string function = fmt::format("fold_filters<{}, {}>", device_type(folding.w.dtype),
                                             device_type(folded_type_of(folding)));
    if (launches.empty() || launches.back().function != function ||
        launches.back().jobs == most_fold_jobs ||
        launches.back().blocks >= most_blocks_before_a_job) {
      launches.push_back({function, gpu.load({"streaming/fold.cuh", function, "FoldArguments",
                                              streaming_threads, 4, 0, true})});
    }
    FoldLaunch& launch = launches.back();
    const FoldJob& job = launch.arguments.jobs[launch.jobs] = job_of(folding);
    launch.blocks += ceil_div(job.geometry.channels, job.rows);
    launch.arguments.end_blocks[launch.jobs++] = launch.blocks;
  }
  return {0, [launches](Addresses addresses, void* /*workspace*/, Stream stream) {
            for (const FoldLaunch& launch : launches) launch.run(addresses, stream);
          }};
}

}  // namespace faltung::cuda
