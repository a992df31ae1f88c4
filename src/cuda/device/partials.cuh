// The sums of a gradient: across the threads of a block, then across blocks. The order is fixed,
// so results repeat bit for bit.
#pragma once

#include "cuda/device/element.cuh"
#include "cuda/device/place.cuh"
#include "cuda/device/warp.cuh"

namespace faltung::cuda {

template <class Element, class Real>
__forceinline__ void write_gradient(const Epilogue& epilogue, Real sum, Element& out) {
  Real value = Real(epilogue.alpha) * sum;
  if (epilogue.beta != 0) value += Real(epilogue.beta) * out;
  out = Element(value);
}

/// `data` is that of the partials' weights or biases.
template <class Element, class Real>
__forceinline__ void write_partial(const Partials& partials, int partial, const void* data,
                                   Index offset, Real sum) {
  void* to = const_cast<void*>(data);
  if (partials.stride == 0) {
    write_gradient(partials.epilogue, sum, static_cast<Element*>(to)[offset]);
  } else {
    static_cast<Real*>(to)[partial * partials.stride + offset] = sum;
  }
}

/// Thread `worker * lanes + lane` brings `sums`, and `leave(lane, index, total)` gets each total
/// over the workers. With `IsOneLane`, every thread is a worker.
template <int Threads, bool IsOneLane, class Real, int Count, class Leave>
__forceinline__ void add_over_workers(const Real (&sums)[Count], int lanes, const Leave& leave) {
  constexpr int holders = IsOneLane ? Threads / warp_size : Threads;
  constexpr int per_round = IsOneLane ? Count : smaller(Count, 16);
  __shared__ Real held[per_round][holders + 1];
  const int thread = static_cast<int>(threadIdx.x);
  const int workers = IsOneLane ? holders : Threads / lanes;
  admit_next_kernel();
  unroll<parts_of(Count, per_round)>([&]<int Round> {
    constexpr int first = Round * per_round;
    constexpr int count = smaller(per_round, Count - first);
    if (Round > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if constexpr (IsOneLane) {
        const Real total = add_over_lanes(sums[first + i]);
        if (thread % warp_size == 0) held[i][thread / warp_size] = total;
      } else {
        held[i][thread] = sums[first + i];
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int number = thread; number < count * lanes; number += Threads) {
      Real total = 0;
      for (int worker = 0; worker < workers; ++worker)
        total += held[number % count][worker * lanes + number / count];
      leave(number / count, first + number % count, total);
    }
  });
}

/// The first of a sum's adders gets its `Run` neighbouring totals, from `offset` in each partial.
template <class Real, int Run>
__forceinline__ Vector<Real, Run> add_over_partials(const AddPartialsArguments& arguments,
                                                    unsigned offset, bool is_wanted) {
  __shared__ Real held[Run][partial_threads];
  const unsigned sums = partial_threads / arguments.adders;
  const unsigned adder = threadIdx.x / sums;
  const Real* first = once_written<Real>(arguments.partials) + offset;
  Vector<Real, Run> totals{};
#pragma unroll 1
  for (unsigned partial = adder; partial < unsigned(arguments.count);
       partial += 8 * arguments.adders) {
    Vector<Real, Run> parts[8];
#pragma unroll
    for (unsigned i = 0; i < 8; ++i) {
      const unsigned own = partial + i * arguments.adders;
      parts[i] = Vector<Real, Run>::load(first + own * arguments.stride,
                                         is_wanted && own < unsigned(arguments.count));
    }
#pragma unroll
    for (int i = 0; i < 8 * Run; ++i) totals.at[i % Run] += parts[i / Run].at[i % Run];
  }
#pragma unroll
  for (int i = 0; i < Run; ++i) held[i][threadIdx.x] = totals.at[i];
  __syncthreads();
  for (unsigned other = 1; adder == 0 && other < arguments.adders; ++other) {
#pragma unroll
    for (int i = 0; i < Run; ++i) totals.at[i] += held[i][other * sums + threadIdx.x];
  }
  return totals;
}

/// For weights alone, packed and aligned as the partials are, and without a beta.
template <class Element>
void add_packed_partials(const AddPartialsArguments& arguments) {
  using Real = ComputeType<Element>;
  using Run = Vector<Element, packed_partial_run>;
  const unsigned sums = partial_threads / arguments.adders;
  const unsigned offset = (blockIdx.x * sums + threadIdx.x % sums) * packed_partial_run;
  const bool is_wanted = offset < arguments.weight_count;
  const auto totals = add_over_partials<Real, packed_partial_run>(arguments, offset, is_wanted);
  Run run;
#pragma unroll
  for (int i = 0; i < packed_partial_run; ++i)
    run.at[i] = Real(arguments.epilogue.alpha) * totals.at[i];
  store_global<Run::bytes>(static_cast<Element*>(arguments.weights) + offset, run.bits(),
                           is_wanted && threadIdx.x < sums);
}

template <class Element>
void add_partials(const AddPartialsArguments& arguments) {
  if (is_closed(arguments.gate)) return;
  const unsigned sums = partial_threads / arguments.adders;
  unsigned number = blockIdx.x * sums + threadIdx.x % sums;
  const bool is_wanted = number < arguments.weight_count + arguments.bias_count;
  auto* to = static_cast<Element*>(arguments.weights);
  unsigned offset = 0;
  if (number < arguments.weight_count) {
#pragma unroll
    for (int axis = 0; axis < 5; ++axis) {
      const int index = take(number, arguments.extents[axis]);
      to += index * arguments.strides[axis];
      offset += index * arguments.partial_strides[axis];
    }
  } else {
    to = static_cast<Element*>(arguments.biases) +
         (number - arguments.weight_count) * arguments.bias_stride;
    offset = number;
  }

  const auto total = add_over_partials<ComputeType<Element>, 1>(arguments, offset, is_wanted).at[0];
  if (is_wanted && threadIdx.x < sums) write_gradient(arguments.epilogue, total, *to);
}

}  // namespace faltung::cuda
