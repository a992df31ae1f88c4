// Keeps the FFT's results within their own bounds. Its error grows with whole patches, while a
// result may be off only by a share of the magnitudes of its own terms. Their sum is at least the
// result's magnitude, and sums in f64 are so close that this clears all but a few. A window of
// zeros then gives 0, and the other weak results are summed plainly.
#pragma once

#include "cuda/algorithms/fft/spectra.cuh"
#include "cuda/device/warp.cuh"

namespace faltung::cuda {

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

/// `Warps` is 1 or all of the block's. Each thread gets what `join` makes of their values.
template <int Warps, class Value, class Join>
__forceinline__ Value join_over_warps(Value own, const Join& join) {
  if constexpr (Warps > 1) {
    auto* const all = shared_memory<Value>();
    __syncthreads();
    if (lane_number() == 0) all[threadIdx.x / warp_size] = own;
    __syncthreads();
    own = all[0];
#pragma unroll
    for (int warp = 1; warp < Warps; ++warp) own = join(own, all[warp]);
  }
  return own;
}

__forceinline__ Segment empty_segment() { return {0, 0, 0x7fffffff, -1, 0}; }

inline void measure_patches(const MeasureArguments& arguments) {
  const double* const patches = in_turn<double>(arguments.patches);
  if (arguments.weak != nullptr && blockIdx.x + threadIdx.x == 0) *arguments.weak = {};
  unsigned patch = warp_number();
  if (patch >= arguments.count) return;
  const int first = take(patch, arguments.segments_per_patch) * segment_length;
  const double* reals = patches + Index{patch} * arguments.length;
  Segment own = empty_segment();
#pragma unroll
  for (int done = 0; done < segment_length; done += warp_size) {
    const int at = first + done + lane_number();
    const double real = Vector<double, 1>::load(reals + at, at < arguments.length).at[0];
    if (real != 0)
      own = joined(own, {fabs(real), real * real, at, at, fabs(real - rint(real)) > 0 ? 1 : 0});
  }
  own = join_over_lanes(own);
  if (lane_number() == 0) arguments.segments[warp_number()] = own;
}

/// The patches of the two operands whose products make one patch of results.
class Factors {
 public:
  __forceinline__ Factors(const GuardArguments& arguments, unsigned patch)
      : product_(arguments.product) {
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
    return kept_[operand] * one.kept_stride + group_ * one.group_stride +
           summed * one.summed_stride;
  }

 private:
  const SpectraArguments& product_;
  int kept_[2];
  int group_;
};

/// Over `patches` patches, of which `patch_of(i)` gives each.
template <int Warps, class PatchOf>
__forceinline__ Segment join_patches(const Segment* segments, const Divisor& per_patch, int patches,
                                     const PatchOf& patch_of) {
  constexpr int threads = Warps * warp_size;
  Segment all = empty_segment();
#pragma unroll 4
  for (unsigned number = threadIdx.x % threads; number < patches * per_patch.value;
       number += threads) {
    unsigned rest = number;
    const int segment = take(rest, per_patch);
    all = joined(all, segments[patch_of(rest) * per_patch.value + segment]);
  }
  return join_over_warps<Warps>(join_over_lanes(all),
                                [](const Segment& a, const Segment& b) { return joined(a, b); });
}

/// Where the image has values that are not 0, as seen from one segment of a sweep's results.
class Activity {
 public:
  __forceinline__ Activity(const GuardArguments& arguments, const Segment* segments,
                           const Factors& factors, int patches, int segment) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      reach_ += static_cast<int>(arguments.taps[axis].value - 1) * arguments.tap_pitches[axis];
    const auto per_patch = static_cast<int>(arguments.segments_per_patch.value);
    const int end = smaller(per_patch, segment + 2 + reach_ / segment_length);
    Segment later = empty_segment();
    for (int i = 0; i < patches; ++i) {
      const Segment* patch = segments + factors.patch_of(0, i) * per_patch;
      own_ = joined(own_, patch[segment]);
      for (int at = segment + 1 + lane_number(); at < end; at += warp_size)
        later = joined(later, patch[at]);
    }
    next_ = join_over_lanes(later).first;
  }

  /// It may say no if the zeros are few.
  __forceinline__ bool has_only_zeros_under(int position) const {
    const int last = position + reach_;
    return (own_.last < position || own_.first > last) && next_ > last;
  }

 private:
  int reach_ = 0;
  Segment own_ = empty_segment();
  int next_;
};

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

/// Scales the results, which the inverse transform does not, and lists the weak ones. A warp's or
/// block's segments lie in one patch.
template <int Warps>
void screen_patches(const GuardArguments& arguments) {
  auto* const results = const_cast<double*>(in_turn<double>(arguments.results.patches));
  const Segment* const images = once_written<Segment>(arguments.segments[0]);
  unsigned patch = warp_number();
  if (patch >= arguments.segment_count) return;
  const Divisor& per_patch = arguments.segments_per_patch;
  const int segment = take(patch, per_patch);
  const auto length = static_cast<int>(arguments.results.runs.value * arguments.results.run.value);
  const double scale = 1.0 / length;
  double* const reals = results + Index{patch} * length;
  double values[segment_length / warp_size];
#pragma unroll
  for (int i = 0; i < segment_length / warp_size; ++i) {
    const int at = segment * segment_length + i * warp_size + lane_number();
    values[i] = at < length ? reals[at] * scale : 0;
  }

  const Factors factors(arguments, patch);
  const int summed = arguments.product.summed;
  const Segment image = join_patches<Warps>(images, per_patch, summed,
                                            [&](unsigned i) { return factors.patch_of(0, i); });
  const Segment filter =
      join_patches<Warps>(once_written<Segment>(arguments.segments[1]), per_patch, summed,
                          [&](unsigned i) { return factors.patch_of(1, i); });
  // The zeros between the inputs of strided backward-data must not meet such a weight.
  if (!is_finite(filter.energy)) arguments.weak->gate = 1;
  const double typical = image.peak * sqrt(filter.energy);
  double largest = typical * arguments.root_of_terms;
  if (arguments.segments[2] != nullptr) {
    const Segment own = join_patches<Warps>(once_written<Segment>(arguments.segments[2]), per_patch,
                                            1, [&](unsigned) { return Index{patch}; });
    largest = is_finite(own.energy) ? own.peak * scale : own.energy;
  }
  const double error = arguments.error * (typical + largest) + arguments.tone_error * typical;
  const bool has_integers = (image.has_fraction | filter.has_fraction) == 0;
  const bool is_usable = is_finite(image.energy + error) && (!has_integers || error < 0.25);
  unsigned doubts = 0;
#pragma unroll
  for (int i = 0; i < segment_length / warp_size; ++i) {
    const int at = segment * segment_length + i * warp_size + lane_number();
    if (at >= length) break;
    const bool is_sure = is_usable && (has_integers || fabs(values[i]) * arguments.bound >= error);
    doubts |= (is_sure ? 0U : 1U) << i;
    reals[at] = !is_sure ? 0 : (has_integers ? rint(values[i]) : values[i]);
  }
  if (__any_sync(0xffffffffU, doubts != 0 ? 1 : 0) == 0) return;
  const bool is_sweep = arguments.is_gradient == 0;
  const Activity activity(arguments, images, factors, is_sweep ? summed : 0, segment);
#pragma unroll 1
  for (int at = segment * segment_length + lane_number(); doubts != 0;
       doubts >>= 1U, at += warp_size) {
    Index offset = 0;
    if ((doubts & 1U) != 0 && !(is_sweep && activity.has_only_zeros_under(at)) &&
        find_element(arguments.results, patch, at, offset)) {
      list_as_weak(arguments, patch * length + at);
    }
  }
}

/// Sums the weak results of a sweep plainly, from the patches, with a warp or a block for each.
template <int Warps>
void mend_patches(const GuardArguments& arguments) {
  constexpr int threads = Warps * warp_size;
  // Loads in flight, since a few weak results leave nothing else to hide their latency.
  constexpr int batch = 8;
  const WeakList* const weak = in_turn<WeakList>(arguments.weak);
  if (weak->gate != 0) return;
  const unsigned length = arguments.results.runs.value * arguments.results.run.value;
  const unsigned taps = arguments.taps[0].value * arguments.taps[1].value * arguments.taps[2].value;
  for (unsigned place = warp_number() / Warps; place < weak->count;
       place += gridDim.x * (spectra_threads / threads)) {
    const unsigned number = reinterpret_cast<const unsigned*>(weak + 1)[place];
    const Factors factors(arguments, number / length);
    double sum = 0;
    for (int i = 0; i < arguments.product.summed; ++i) {
      const double* inputs =
          arguments.patches[0] + factors.patch_of(0, i) * length + number % length;
      const double* weights = arguments.patches[1] + factors.patch_of(1, i) * length;
      for (unsigned first = threadIdx.x % threads; first < taps; first += batch * threads) {
        double pairs[batch][2];
#pragma unroll
        for (int j = 0; j < batch; ++j) {
          unsigned rest = first + j * threads;
          const bool present = rest < taps;
          int at = take(rest, arguments.taps[2]) * arguments.tap_pitches[2];
          at += take(rest, arguments.taps[1]) * arguments.tap_pitches[1];
          at += static_cast<int>(rest * arguments.tap_pitches[0]);
          pairs[j][0] = Vector<double, 1>::load(inputs + at, present).at[0];
          pairs[j][1] = Vector<double, 1>::load(weights + at, present).at[0];
        }
#pragma unroll
        for (const auto& pair : pairs) sum += pair[0] * pair[1];
      }
    }
    sum = join_over_warps<Warps>(add_over_lanes(sum), [](double a, double b) { return a + b; });
    if (threadIdx.x % threads == 0) static_cast<double*>(arguments.results.patches)[number] = sum;
  }
}

}  // namespace faltung::cuda
