#include "cpu/kernels/magnitudes.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/magnitudes.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Of a tap's mean magnitude. A higher floor suits dense images, and a lower one sparse images.
constexpr double floor_share = 0.2;
// Weights with random signs seldom add up to more than this times their mean times sqrt(count).
constexpr double random_coherence = 4;

template <class Real>
struct Magnitudes {
  using Tag = hn::ScalableTag<Real>;
  using Vector = hn::Vec<Tag>;
  static constexpr auto lanes = static_cast<Index>(hn::MaxLanes(Tag()));
  // What underflow can take from one square.
  static constexpr Real tiny = std::numeric_limits<Real>::min();

  static HWY_INLINE Vector load(const Real* from) { return hn::LoadU(Tag(), from); }
  static HWY_INLINE void store(Vector values, Real* to) { hn::StoreU(values, Tag(), to); }
  static HWY_INLINE Vector all(double value) { return hn::Set(Tag(), Real(value)); }
  static HWY_INLINE Real total_of(Vector values) {
    return hn::GetLane(hn::SumOfLanes(Tag(), values));
  }
  static HWY_INLINE Vector above_underflow(Vector squares, Vector magnitude, Index count) {
    return hn::Add(squares,
                   hn::IfThenElseZero(hn::Gt(magnitude, all(0)), all(tiny * double(count))));
  }

  template <class Visit>
  static HWY_INLINE Vector add_squares(const Real* first, Loop rows, Loop columns,
                                       const Visit& visit) {
    Vector energy = all(0);
    for (Index y = 0; y < rows.count; ++y, first += rows.from) {
      // Chains of their own overlap in the pipeline.
      Vector squares[2] = {all(0), all(0)};
      const auto add = [&](Index x, Vector& sum) HWY_ATTR {
        const Vector value = load(first + x * columns.from);
        sum = hn::MulAdd(value, value, sum);
        visit(value);
      };
      Index x = 0;
      for (; x + 1 < columns.count; x += 2) {
        add(x, squares[0]);
        add(x + 1, squares[1]);
      }
      if (x < columns.count) add(x, squares[0]);
      energy = hn::Add(energy, hn::Add(squares[0], squares[1]));
    }
    return energy;
  }

  static void measure_lanes(const Pixels& pixels, Pointer out) {
    const auto [data, rows, columns, vectors] = pixels;
    const Index width = vectors.count * lanes;
    for (Index v = 0; v < vectors.count; ++v) {
      Vector peak = all(0);
      Vector least = all(std::numeric_limits<double>::infinity());
      const Vector energy = add_squares(data.as<Real>() + v * vectors.from, rows, columns,
                                        [&](Vector value) HWY_ATTR {
                                          peak = hn::Max(peak, hn::Abs(value));
                                          least = hn::Min(least, hn::Abs(value));
                                        });
      Real* const to = out.as<Real>() + v * lanes;
      store(above_underflow(energy, peak, rows.count * columns.count), to + energy_row * width);
      store(peak, to + peak_row * width);
      store(least, to + least_row * width);
    }
  }

  static Energy measure_pixels(const Pixels& pixels, Pointer one_norms, Pointer two_norms,
                               Pointer room) {
    const auto [data, rows, columns, vectors] = pixels;
    Real* const energies = room.as<Real>();
    Real* one = one_norms.as<Real>();
    Real* two = two_norms.as<Real>();
    const Index width = vectors.count * lanes;
    Vector any = all(0);
    for (Index y = 0; y < rows.count; ++y) {
      for (Index x = 0; x < columns.count; ++x) {
        const Real* const pixel = data.as<Real>() + y * rows.from + x * columns.from;
        Vector sum = all(0);
        Vector squares = all(0);
        for (Index v = 0; v < vectors.count; ++v) {
          const Vector value = load(pixel + v * vectors.from);
          sum = hn::Add(sum, hn::Abs(value));
          squares = hn::MulAdd(value, value, squares);
        }
        any = hn::Or(any, sum);
        *one++ = total_of(sum);
        *two++ = total_of(squares);
      }
    }
    for (Real* at = two_norms.as<Real>(); at < two; at += lanes)
      store(hn::Sqrt(hn::Add(load(at), all(tiny * double(width)))), at);
    Vector sum = all(0);
    for (Index v = 0; v < vectors.count; ++v) {
      const Vector energy =
          add_squares(data.as<Real>() + v * vectors.from, rows, columns, [](Vector) HWY_ATTR {});
      store(energy, energies + v * lanes);
      sum = hn::Add(sum, energy);
    }
    if (hn::AllTrue(Tag(), hn::Eq(any, all(0)))) return {0, 0};
    const Real total = total_of(sum) + tiny * Real(width * rows.count * columns.count);
    // In shares of the total, since fourth powers would leave the type's range.
    const Vector scale = all(1 / double(total));
    Vector spread = all(0);
    for (Index at = 0; at < width; at += lanes) {
      const Vector distance = hn::MulSub(load(energies + at), scale, all(1 / double(width)));
      spread = hn::MulAdd(distance, distance, spread);
    }
    return {total, double(total) * std::sqrt(double(total_of(spread)))};
  }

  static void measure_taps(const Pixels& filter, Pointer out, Pointer room) {
    const Index width = filter.vectors.count * lanes;
    for (Index at = 0; at < width; at += lanes) {
      measure_vector(filter.data.as<Real>() + at, filter.rows, filter.columns, out.as<Real>() + at,
                     width, room.as<Real>());
    }
  }

  static void measure_vector(const Real* filter, Loop channels, Loop taps, Real* out, Index width,
                             Real* energies) {
    Real* const first = out + tap_rows * width;
    Real* const end = first + 2 * taps.count * width;
    for (Real* at = first; at < end; at += width) store(all(0), at);
    // The rows of a tap first gather its magnitudes and its signed weights.
    Vector total = all(0);
    for (Index c = 0; c < channels.count; ++c) {
      const Real* weight = filter + c * channels.from;
      Vector squares = all(0);
      for (Real* at = first; at < end; at += 2 * width, weight += taps.from) {
        const Vector value = load(weight);
        squares = hn::MulAdd(value, value, squares);
        store(hn::Add(load(at), hn::Abs(value)), at);
        store(hn::Add(load(at + width), value), at + width);
      }
      store(squares, energies + c * lanes);
      total = hn::Add(total, squares);
    }
    const auto count = static_cast<double>(channels.count);
    Vector coherence = all(0);
    Vector any = all(0);
    for (Real* at = first; at < end; at += 2 * width) {
      const Vector sum = load(at);
      const Vector excess =
          hn::NegMulAdd(sum, all(random_coherence / std::sqrt(count)), hn::Abs(load(at + width)));
      coherence = hn::Add(coherence, hn::Max(excess, all(0)));
      any = hn::Add(any, sum);
      store(hn::Mul(sum, all(floor_share / count)), at);
      store(all(0), at + width);
    }
    total = above_underflow(total, any, channels.count * taps.count);
    const Vector scale = hn::IfThenElseZero(hn::Gt(total, all(0)), hn::Div(all(1), total));
    Vector spread = all(0);
    for (Index c = 0; c < channels.count; ++c) {
      const Real* weight = filter + c * channels.from;
      for (Real* at = first; at < end; at += 2 * width, weight += taps.from) {
        const Vector deficit = hn::Max(hn::Sub(load(at), hn::Abs(load(weight))), all(0));
        store(hn::MulAdd(deficit, deficit, load(at + width)), at + width);
      }
      const Vector distance = hn::MulSub(load(energies + c * lanes), scale, all(1 / count));
      spread = hn::MulAdd(distance, distance, spread);
    }
    for (Real* at = first; at < end; at += 2 * width)
      store(hn::Sqrt(above_underflow(load(at + width), load(at), channels.count)), at + width);
    store(total, out + total_row * width);
    store(hn::Mul(total, hn::Sqrt(spread)), out + spread_row * width);
    store(coherence, out + coherence_row * width);
  }

  static double reduce_taps(const FilterNorms& filter, Pointer worst) {
    const auto [data, vectors, row_stride, stages, taps, scales] = filter;
    const Index rows = tap_rows + 2 * taps;
    Vector largest = all(0);
    for (const auto [first, place] : vectors) {
      Vector size = all(0);
      Vector energy = all(0);
      for (Index stage = 0; stage < stages.count; ++stage) {
        const Real* const own = data.as<Real>() + first + stage * stages.from;
        energy = hn::Add(energy, load(own + total_row * row_stride));
        for (Index row = tap_rows; row < rows; row += 2)
          size = hn::Add(size, load(own + row * row_stride));
      }
      const Vector scale = hn::IfThenZeroElse(hn::Eq(energy, all(0)), hn::Div(all(1), size));
      if (!hn::AllTrue(Tag(), hn::IsFinite(hn::Mul(hn::Mul(energy, scale), scale))))
        return std::numeric_limits<double>::quiet_NaN();
      store(scale, scales.as<Real>() + place);
      largest = hn::Max(largest, size);
    }
    for (Index at = 0; at < stages.count * rows; ++at) {
      const Index row = at < rows ? at : at % rows;
      const bool is_floor = row >= tap_rows && (row - tap_rows) % 2 == 0;
      const Real* const own =
          data.as<Real>() + (at < rows ? 0 : at / rows * stages.from) + row * row_stride;
      // No floor is above the sum of all, and the least one is the most of their negatives.
      Vector most = all(is_floor ? -1 : 0);
      for (const auto [first, place] : vectors) {
        const Vector scale = load(scales.as<Real>() + place);
        Vector value = hn::Mul(load(own + first), scale);
        if (row < coherence_row) value = hn::Mul(value, scale);
        if (is_floor) value = hn::IfThenElse(hn::Gt(scale, all(0)), hn::Neg(value), most);
        most = hn::Max(most, value);
      }
      worst.as<Real>()[at] = std::abs(hn::GetLane(hn::MaxOfLanes(Tag(), most)));
    }
    return hn::GetLane(hn::MaxOfLanes(Tag(), largest));
  }

  static HWY_INLINE Vector bound_of(Vector floor, Vector deficit, Vector one, Vector two) {
    return hn::Max(hn::NegMulAdd(deficit, two, hn::Mul(floor, one)), all(0));
  }

  static void bound_pixels(const PixelNorms& pixels, Index stages, Pointer worst, Pointer bounds,
                           Index count) {
    const auto [ones, twos, stage_stride, taps] = pixels;
    for (Index at = 0; at < count; at += lanes) {
      const Real* row = worst.as<Real>();
      Vector sum = all(0);
      for (Index start = at; start < stages * stage_stride; start += stage_stride) {
        row += tap_rows;
        for (const Offsets tap : taps) {
          sum = hn::Add(sum, bound_of(hn::Set(Tag(), row[0]), hn::Set(Tag(), row[1]),
                                      load(ones.as<Real>() + start + tap.from),
                                      load(twos.as<Real>() + start + tap.from)));
          row += 2;
        }
      }
      store(sum, bounds.as<Real>() + at);
    }
  }

  // They share the loads of the filter, and hide the latency of each other's sums.
  static constexpr int pixels_at_once = 6;

  static HWY_INLINE void own_bounds(const PixelNorms& pixels, std::span<const DoubtfulPixel> some,
                                    const FilterNorms& filter, Index first,
                                    Vector (&bounds)[pixels_at_once]) {
    const Index row_stride = filter.row_stride;
    Index places[pixels_at_once];
#pragma GCC unroll 8
    for (int at = 0; at < pixels_at_once; ++at) {
      places[at] = some[std::min<std::size_t>(at, some.size() - 1)].pixel;
      bounds[at] = all(0);
    }
    for (Index stage = 0; stage < filter.stages.count; ++stage) {
      const Real* row =
          filter.data.as<Real>() + first + stage * filter.stages.from + tap_rows * row_stride;
      for (const Offsets tap : pixels.taps) {
        const Real* const ones = pixels.ones.as<Real>() + stage * pixels.stage_stride + tap.from;
        const Real* const twos = pixels.twos.as<Real>() + stage * pixels.stage_stride + tap.from;
        const Vector floor = load(row);
        const Vector deficit = load(row + row_stride);
#pragma GCC unroll 8
        for (int at = 0; at < pixels_at_once; ++at) {
          bounds[at] =
              hn::Add(bounds[at], bound_of(floor, deficit, hn::Set(Tag(), ones[places[at]]),
                                           hn::Set(Tag(), twos[places[at]])));
        }
        row += 2 * row_stride;
      }
    }
  }

  static void mark_weak_pixels(const PixelNorms& pixels, const FilterNorms& filter,
                               const Energy* image, std::span<const DoubtfulPixel> doubtful,
                               double coherent_limit) {
    const Index row_stride = filter.row_stride;
    for (const auto [first, place] : filter.vectors) {
      const Vector scale = load(filter.scales.as<Real>() + place);
      Vector variance = all(0);
      Vector coherent = all(0);
      for (Index stage = 0; stage < filter.stages.count; ++stage) {
        const Real* row = filter.data.as<Real>() + first + stage * filter.stages.from;
        const Vector total = hn::Mul(hn::Mul(load(row + total_row * row_stride), scale), scale);
        const Vector spread = hn::Mul(hn::Mul(load(row + spread_row * row_stride), scale), scale);
        variance = hn::MulAdd(total, all(image[stage].total),
                              hn::MulAdd(spread, all(image[stage].spread), variance));
        coherent = hn::MulAdd(load(row + coherence_row * row_stride),
                              all(std::sqrt(image[stage].total)), coherent);
      }
      const Vector typical = hn::Sqrt(variance);
      coherent = hn::Mul(coherent, all(coherent_limit));
      for (std::size_t done = 0; done < doubtful.size(); done += pixels_at_once) {
        const auto some =
            doubtful.subspan(done, std::min<std::size_t>(pixels_at_once, doubtful.size() - done));
        if (std::ranges::all_of(some, [](const DoubtfulPixel& one) { return *one.is_weak != 0; }))
          continue;
        Vector bounds[pixels_at_once];
        own_bounds(pixels, some, filter, first, bounds);
        for (const Vector* bound = bounds; const auto [pixel, limit, is_weak] : some) {
          const Vector left = hn::Mul(hn::Sub(*bound++, coherent), scale);
          if (!hn::AllTrue(Tag(), hn::Ge(left, hn::Mul(typical, all(limit))))) *is_weak = 1;
        }
      }
    }
  }

  static void scale_magnitudes(const Pixels& pixels, Pointer scales) {
    const auto [data, rows, columns, vectors] = pixels;
    for (Index v = 0; v < vectors.count; ++v) {
      const Vector scale = load(scales.as<Real>() + v * lanes);
      const auto is_factor = hn::Gt(scale, all(0));
      for (Index y = 0; y < rows.count; ++y) {
        Real* at = data.as<Real>() + v * vectors.from + y * rows.from;
        for (Index x = 0; x < columns.count; ++x, at += columns.from)
          store(hn::IfThenElse(is_factor, hn::Mul(hn::Abs(load(at)), scale), hn::Neg(scale)), at);
      }
    }
  }

  static Index keep_short_rows(std::span<Offsets> rows, Pointer sums, Index width, Pointer limits) {
    Index kept = 0;
    for (const Offsets row : rows) {
      const Real* const first = sums.as<Real>() + row.to;
      Vector least = load(first);
      for (Index at = lanes; at < width; at += lanes) least = hn::Min(least, load(first + at));
      rows[kept] = row;
      kept += hn::AllTrue(Tag(), hn::Ge(least, all(limits.as<Real>()[row.to / width]))) ? 0 : 1;
    }
    return kept;
  }

  static MagnitudeKernels kernels() {
    return {measure_lanes, measure_pixels,   measure_taps,     reduce_taps,
            bound_pixels,  mark_weak_pixels, scale_magnitudes, keep_short_rows};
  }
};

}  // namespace

MagnitudeKernels describe_magnitudes(DType dtype) {
  return dtype == DType::f64 ? Magnitudes<double>::kernels() : Magnitudes<float>::kernels();
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_magnitudes);

MagnitudeKernels magnitude_kernels(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(describe_magnitudes)(dtype);
}

}  // namespace faltung::cpu
#endif
