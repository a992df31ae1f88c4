// The sums behind a norm's statistics or its gradient, from a thread's registers to Moments.
#pragma once

#include "cuda/device/place.cuh"
#include "cuda/device/warp.cuh"

namespace faltung::cuda {

/// From the sums of `count` distances from a pivot, and of their squares. With a pivot of 0 the
/// sums stay as they are.
__forceinline__ Moments moments_around(double pivot, double count, double sum, double squares) {
  if (pivot == 0) return {sum, squares};
  const double whole = sum + pivot * count;
  return {whole, squares + pivot * (whole + sum)};
}

/// Lanes that are a multiple of `Lanes` apart hold the same `Run` channels. At each step of adding
/// theirs up, a lane goes on with only half of them, which takes far fewer shuffles.
template <int Run, int Lanes>
struct LaneTotals {
  static constexpr int kept = parts_of(Run * Lanes, warp_size);

  /// Leaves this lane's totals in the first `kept` places. Without `Adds`, it only picks those.
  template <bool Adds = true, int Count = Run, int Distance = warp_size / 2>
  static __forceinline__ void gather(float (&values)[Run]) {
    if constexpr (Distance >= Lanes) {
      const bool is_upper = (lane_number() & Distance) != 0;
#pragma unroll
      for (int i = 0; i < parts_of(Count, 2); ++i) {
        const float lower = values[i];
        const float upper = values[i + Count / 2];
        values[i] = is_upper ? upper : lower;
        if constexpr (Adds)
          values[i] += __shfl_xor_sync(0xffffffffU, is_upper ? lower : upper, Distance);
      }
      gather<Adds, parts_of(Count, 2), Distance / 2>(values);
    }
  }

  /// The place of the first of those in the run.
  static __forceinline__ int first() { return lane_number() * Run / warp_size / kept * kept; }

  /// Where several lanes end with the same totals, one of them is their owner.
  static __forceinline__ bool is_owner() {
    return lane_number() % (warp_size * kept / Run) < Lanes;
  }
};

/// A thread's two sums for each channel of its run.
template <int Run>
struct RunSums {
  template <class Values>
  __forceinline__ void add(const Values& values, const Values& distances) {
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      sums[i] += values.at[i];
      products[i] += values.at[i] * distances.at[i];
    }
  }

  float sums[Run] = {};
  float products[Run] = {};
};

/// For statistics it sums the distances from its first values, so that a mean far from zero costs
/// no accuracy. A gradient's sums leave the pivots at 0.
template <int Run>
struct PivotedSums : RunSums<Run> {
  template <class Values>
  __forceinline__ void add_to_statistics(Values values) {
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      pivots[i] = count == 0 ? values.at[i] : pivots[i];
      values.at[i] -= pivots[i];
    }
    this->add(values, values);
    ++count;
  }

  /// Moves to the pivots of the first lane that has any for the same channels, and counts for all.
  template <int Lanes>
  __forceinline__ void share_pivots() {
    constexpr auto alike = static_cast<unsigned>(0xffffffffULL / ((1ULL << unsigned{Lanes}) - 1));
    const unsigned holders =
        __ballot_sync(0xffffffffU, count) & alike << unsigned(lane_number() % Lanes);
    const int source = holders == 0 ? lane_number() : __ffs(static_cast<int>(holders)) - 1;
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      const float shared = __shfl_sync(0xffffffffU, pivots[i], source);
      const float step = count == 0 ? 0 : pivots[i] - shared;
      const float moved = this->sums[i] + step * static_cast<float>(count);
      this->products[i] += step * (moved + this->sums[i]);
      this->sums[i] = moved;
      pivots[i] = shared;
    }
    count = add_over_lanes<Lanes>(count);
  }

  __forceinline__ Moments moments(int i) const {
    return moments_around(pivots[i], count, this->sums[i], this->products[i]);
  }

  float pivots[Run] = {};
  int count = 0;
};

}  // namespace faltung::cuda
