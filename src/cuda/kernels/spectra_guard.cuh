// Keeps the FFT's results within their own bounds. Its error grows with whole patches, while a
// result may be off only by a share of the magnitudes of its own terms. Their sum is at least the
// result's magnitude, and sums in f64 are so close that this clears all but a few. A window of zeros
// then gives 0, and the other weak results are summed plainly.
#pragma once

#include "cuda/kernels/spectra.cuh"
#include "cuda/kernels/warp.cuh"

namespace faltung::cuda {

inline constexpr int loads_in_flight = 4;

__forceinline__ unsigned warp_number() {
  return blockIdx.x * (spectra_threads / warp_size) + threadIdx.x / warp_size;
}

__forceinline__ Segment joined(const Segment& a, const Segment& b) {
  return {fmax(a.peak, b.peak), a.energy + b.energy, smaller(a.first, b.first),
          a.last < b.last ? b.last : a.last, a.has_fraction | b.has_fraction};
}

__forceinline__ Segment join_over_lanes(Segment own) {
#pragma unroll
  for (int distance = warp_size / 2; distance > 0; distance /= 2) {
    const auto other = [&](auto value) { return __shfl_xor_sync(0xffffffffU, value, distance); };
    own = joined(own, {other(own.peak), other(own.energy), other(own.first), other(own.last),
                       other(own.has_fraction)});
  }
  return own;
}

__forceinline__ Segment empty_segment() { return {0, 0, 0x7fffffff, -1, 0}; }

inline void measure_patches(const MeasureArguments& arguments) {
  if (arguments.weak != nullptr && blockIdx.x + threadIdx.x == 0) *arguments.weak = {};
  unsigned patch = warp_number();
  if (patch >= arguments.count) return;
  const int first = take(patch, arguments.segments_per_patch) * segment_length;
  const double* reals = arguments.patches + Index{patch} * arguments.length;
  Segment own = empty_segment();
#pragma unroll loads_in_flight
  for (int done = 0; done < segment_length; done += warp_size) {
    const int at = first + done + lane_number();
    const double real = Vector<double, 1>::load(reals + at, at < arguments.length).at[0];
    if (real != 0) own = joined(own, {fabs(real), real * real, at, at, fabs(real - rint(real)) > 0 ? 1 : 0});
  }
  own = join_over_lanes(own);
  if (lane_number() == 0) arguments.segments[warp_number()] = own;
}

/// The patches of the two operands whose products make one patch of results.
class Factors {
 public:
  __forceinline__ Factors(const GuardArguments& arguments, unsigned patch) : product_(arguments.product) {
    const int inner = take(patch, arguments.inners);
    const int middle = take(patch, arguments.middles);
    const auto outer = static_cast<int>(patch);
    const bool is_gradient = arguments.is_gradient != 0;
    kept_[0] = is_gradient ? inner : outer;
    kept_[1] = is_gradient ? middle : inner;
    group_ = is_gradient ? outer : middle;
  }

  __forceinline__ Index patch_of(int operand, unsigned summed) const {
    const SpectraOperand& one = operand == 0 ? product_.first : product_.second;
    return kept_[operand] * one.kept_stride + group_ * one.group_stride + summed * one.summed_stride;
  }

 private:
  const SpectraArguments& product_;
  int kept_[2];
  int group_;
};

/// Over `patches` patches, of which `patch_of(i)` gives each.
template <class PatchOf>
__forceinline__ Segment join_patches(const Segment* segments, const Divisor& per_patch, int patches,
                                     const PatchOf& patch_of) {
  Segment all = empty_segment();
#pragma unroll 4
  for (unsigned number = lane_number(); number < patches * per_patch.value; number += warp_size) {
    unsigned rest = number;
    const int segment = take(rest, per_patch);
    all = joined(all, segments[patch_of(rest) * per_patch.value + segment]);
  }
  return join_over_lanes(all);
}

/// It may say no if the zeros are few.
__forceinline__ bool has_only_zeros_under(const GuardArguments& arguments, const Factors& factors,
                                          int position) {
  int last = position;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    last += static_cast<int>(arguments.taps[axis].value - 1) * arguments.tap_pitches[axis];
  bool is_empty = true;
  for (int i = 0; i < arguments.product.summed && is_empty; ++i) {
    const Segment* own = arguments.segments[0] + factors.patch_of(0, i) * arguments.segments_per_patch.value;
#pragma unroll 8
    for (int at = position / segment_length; at <= last / segment_length; ++at)
      is_empty &= (own[at].last < position) | (own[at].first > last);
  }
  return is_empty;
}

__forceinline__ void list_as_weak(const GuardArguments& arguments, unsigned number) {
  volatile unsigned& gate = arguments.weak->gate;
  if (gate != 0) return;
  const unsigned place = atomicAdd(&arguments.weak->count, 1);
  if (place < arguments.most_weak) {
    reinterpret_cast<unsigned*>(arguments.weak + 1)[place] = number;
  } else {
    gate = 1;
  }
}

/// Scales the results, which the inverse transform does not, and lists the weak ones.
inline void screen_patches(const GuardArguments& arguments) {
  unsigned patch = warp_number();
  if (patch >= arguments.segment_count) return;
  const Divisor& per_patch = arguments.segments_per_patch;
  const int first = take(patch, per_patch) * segment_length;
  const auto length = static_cast<int>(arguments.results.runs.value * arguments.results.run.value);
  const Factors factors(arguments, patch);
  const int summed = arguments.product.summed;
  const Segment image = join_patches(arguments.segments[0], per_patch, summed, [&](unsigned i) { return factors.patch_of(0, i); });
  const Segment filter = join_patches(arguments.segments[1], per_patch, summed, [&](unsigned i) { return factors.patch_of(1, i); });
  const Segment result = join_patches(arguments.segments[2], per_patch, 1, [&](unsigned) { return Index{patch}; });
  // The zeros between the inputs of strided backward-data must not meet such a weight.
  if (!is_finite(filter.energy)) arguments.weak->gate = 1;

  const double scale = 1.0 / length;
  const double error = arguments.error * (image.peak * sqrt(filter.energy) + result.peak * scale);
  const bool has_integers = (image.has_fraction | filter.has_fraction) == 0;
  const bool is_usable = is_finite(image.energy + result.energy + error) && (!has_integers || error < 0.25);
  double* reals = static_cast<double*>(arguments.results.patches) + Index{patch} * length;
  double values[loads_in_flight];
#pragma unroll 1
  for (int start = first; start < smaller(length, first + segment_length); start += loads_in_flight * warp_size) {
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      const int at = start + i * warp_size + lane_number();
      values[i] = at < length ? reals[at] * scale : 0;
    }
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      const int at = start + i * warp_size + lane_number();
      if (at >= length) break;
      double value = has_integers ? rint(values[i]) : values[i];
      Index offset = 0;
      if (!(is_usable && (has_integers || fabs(value) * arguments.bound >= error)) &&
          find_element(arguments.results, patch, at, offset)) {
        value = 0;
        if (arguments.is_gradient != 0 || !has_only_zeros_under(arguments, factors, at))
          list_as_weak(arguments, patch * length + at);
      }
      reals[at] = value;
    }
  }
}

/// Sums the weak results of a sweep plainly, from the patches, with a warp for each.
inline void mend_patches(const GuardArguments& arguments) {
  if (arguments.weak->gate != 0) return;
  const unsigned length = arguments.results.runs.value * arguments.results.run.value;
  const unsigned taps = arguments.taps[0].value * arguments.taps[1].value * arguments.taps[2].value;
  for (unsigned place = warp_number(); place < arguments.weak->count;
       place += gridDim.x * (spectra_threads / warp_size)) {
    const unsigned number = reinterpret_cast<const unsigned*>(arguments.weak + 1)[place];
    const Factors factors(arguments, number / length);
    double sum = 0;
    for (int i = 0; i < arguments.product.summed; ++i) {
      const double* inputs = arguments.patches[0] + factors.patch_of(0, i) * length + number % length;
      const double* weights = arguments.patches[1] + factors.patch_of(1, i) * length;
#pragma unroll loads_in_flight
      for (unsigned tap = lane_number(); tap < taps; tap += warp_size) {
        unsigned rest = tap;
        int at = take(rest, arguments.taps[2]) * arguments.tap_pitches[2];
        at += take(rest, arguments.taps[1]) * arguments.tap_pitches[1];
        at += static_cast<int>(rest) * arguments.tap_pitches[0];
        sum += inputs[at] * weights[at];
      }
    }
    sum = add_over_lanes(sum);
    if (lane_number() == 0) static_cast<double*>(arguments.results.patches)[number] = sum;
  }
}

}  // namespace faltung::cuda
