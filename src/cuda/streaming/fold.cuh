// Folds the filters of several convolutions in one launch.
#pragma once

#include "cuda/streaming/strip.cuh"

namespace faltung::cuda {

__forceinline__ ChannelMap map_of_channel(const FoldJob& job, int channel) {
  const void* sources[most_fold_terms];
#pragma unroll
  for (int at = 0; at < most_fold_terms; ++at)
    sources[at] = once_written<void>(job.terms[at].values);
  float values[most_fold_terms];
#pragma unroll
  for (int at = 0; at < most_fold_terms; ++at) {
    const FoldTerm& term = job.terms[at];
    values[at] = read_stored(sources[at], term.type, Index{channel} * term.stride, 0);
  }
  ChannelMap map;
#pragma unroll
  for (int at = 0; at < most_fold_terms; ++at) {
    if (at == job.term_count) break;
    const FoldTerm& term = job.terms[at];
    const double operand = double{values[at]} + term.number;
    map.append(term, ChannelMap::takes_root(term) ? sqrt(operand) : operand);
  }
  return map;
}

struct FoldRow {
  float scale;
  /// Where the channel starts in the two filters.
  int from;
  int to;
};

template <class From, int Run>
__forceinline__ void add_weights(const FoldJob& job, const From* first, float (&sums)[Run]) {
  if (Run > 1 && job.reads_runs) {
    const auto run = Vector<From, Run>::load(first);
#pragma unroll
    for (int i = 0; i < Run; ++i) sums[i] += run.at[i];
  } else {
#pragma unroll
    for (int i = 0; i < Run; ++i)
      sums[i] += Vector<From, 1>::load(first + i * job.geometry.from.input).at[0];
  }
}

template <class To, int Run>
__forceinline__ void store_scaled(const float (&weights)[Run], float scale, To* to) {
  constexpr int piece = smaller(Run, 16 / sizeof(To));
#pragma unroll
  for (int done = 0; done < Run; done += piece) {
    Vector<To, piece> folded;
#pragma unroll
    for (int i = 0; i < piece; ++i) folded.at[i] = weights[done + i] * scale;
    store_global<folded.bytes>(to + done, folded.bits());
  }
}

/// The run with this number among those of the block's rows, if there is one.
template <class From, class To, int Run>
__forceinline__ bool fold_run_of(const FoldJob& job, const FoldRow* rows, int row_count,
                                 unsigned number) {
  const FoldGeometry& geometry = job.geometry;
  const int input = take(number, job.runs) * Run;
  int to = input * geometry.to.input;
  FoldGeometry::Taps sources[3];
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    const int tap = take(number, job.taps[axis]);
    to += tap * geometry.to.taps[axis];
    sources[axis] = geometry.sources_of(axis, tap);
  }
  if (number >= row_count) return false;
  const FoldRow row = rows[number];
  const From* const first =
      static_cast<const From*>(job.w) + row.from + input * geometry.from.input;
  const int* const strides = geometry.from.taps;
  float sums[Run] = {};
#pragma unroll 1
  for (int d = sources[0].first; d < sources[0].end; ++d) {
#pragma unroll 1
    for (int h = sources[1].first; h < sources[1].end; ++h) {
#pragma unroll 1
      for (int w = sources[2].first; w < sources[2].end; ++w)
        add_weights(job, first + (d * strides[0] + h * strides[1] + w * strides[2]), sums);
    }
  }
  store_scaled(sums, row.scale, static_cast<To*>(job.folded) + row.to + to);
  return true;
}

/// For a job whose two filters are alike and packed, so that the block's rows are one stretch.
template <class From, class To>
__forceinline__ void scale_rows(const FoldJob& job, const FoldRow* rows, int row_count) {
  using Run = Vector<From, fold_run>;
  const From* const from = static_cast<const From*>(job.w) + rows[0].from;
  To* const to = static_cast<To*>(job.folded) + rows[0].to;
  const unsigned count = row_count * job.row_runs.value;
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < count; first += fold_loads * streaming_threads) {
    Run runs[fold_loads];
#pragma unroll
    for (int i = 0; i < fold_loads; ++i) {
      const unsigned number = first + i * streaming_threads;
      runs[i] = Run::load(from + number * fold_run, number < count);
    }
#pragma unroll
    for (int i = 0; i < fold_loads; ++i) {
      const unsigned number = first + i * streaming_threads;
      unsigned row = number;
      take(row, job.row_runs);
      if (number < count) store_scaled(runs[i].at, rows[row].scale, to + number * fold_run);
    }
  }
}

template <class From, class To>
void fold_filters(const FoldArguments& arguments) {
  __shared__ FoldRow rows[streaming_threads];
  int place = 0;
  while (blockIdx.x >= arguments.end_blocks[place]) ++place;
  const FoldJob& job = arguments.jobs[place];
  const FoldGeometry& geometry = job.geometry;
  const unsigned first_block = place == 0 ? 0 : arguments.end_blocks[place - 1];
  const int first = static_cast<int>(blockIdx.x - first_block) * job.rows;
  const int row_count = smaller(job.rows, geometry.channels - first);
  // The weights arrive while the terms do, or else ahead of their convolution.
  if (job.is_flat && threadIdx.x == streaming_threads - 1) {
    const unsigned row_bytes = job.row_runs.value * fold_run * sizeof(From);
    prefetch(static_cast<const char*>(job.w) + Index{first} * row_bytes, row_count * row_bytes);
  }
  // It lets no kernel start early, since NVIDIA's may take their weights for constants.
  once_written<From>(job.w);
  if (threadIdx.x < row_count) {
    const int channel = first + static_cast<int>(threadIdx.x);
    const ChannelMap map = map_of_channel(job, channel);
    if (geometry.has_wide_bias != 0) {
      static_cast<float*>(job.bias)[channel] = static_cast<float>(map.shift);
    } else {
      static_cast<To*>(job.bias)[channel] = To(static_cast<float>(map.shift));
    }
    if (geometry.leaves_filter != 0)
      static_cast<float*>(job.folded)[channel] = static_cast<float>(map.scale);
    const auto start_in = [&](const FoldStrides& strides) {
      return channel / geometry.outputs * strides.group +
             channel % geometry.outputs * strides.output;
    };
    rows[threadIdx.x] = {static_cast<float>(map.scale), start_in(geometry.from),
                         start_in(geometry.to)};
  }
  if (geometry.leaves_filter != 0) return;
  __syncthreads();
  if (job.is_flat) return scale_rows<From, To>(job, rows, row_count);
  unsigned number = threadIdx.x;
  while (job.has_runs ? fold_run_of<From, To, fold_run>(job, rows, row_count, number)
                      : fold_run_of<From, To, 1>(job, rows, row_count, number)) {
    number += streaming_threads;
  }
}

}  // namespace faltung::cuda
