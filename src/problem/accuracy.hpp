// How far a result may be from the definition. See "Numerics" in docs/problems.md.
#pragma once

#include "faltung/problem.hpp"

namespace faltung {

/// The limit on norm(result - reference) / norm(reference) for a type and a math policy.
inline double error_bound(const Problem& problem) {
  const MathPolicy& math = problem.options().math;
  if (problem.dtype() == DType::f64) return 1e-12;
  if (problem.dtype() == DType::f32) return math.allow_tf32 ? 1e-3 : 1e-5;
  if (problem.dtype() == DType::f16) return math.allow_half_accumulation ? 1e-2 : 1e-3;
  return 5e-3;
}

/// The limit on one output's error, over the sum of the magnitudes of its terms.
inline double window_bound(const Problem& problem) {
  const bool is_tf32 = problem.dtype() == DType::f32 && problem.options().math.allow_tf32;
  return error_bound(problem) * (is_tf32 ? 2 : 1);
}

/// The part of window_bound that is left for a sum, before it is rounded to the output's type.
inline double summation_bound(const Problem& problem) {
  if (problem.dtype() == DType::f16) return window_bound(problem) - 0x1p-11;
  if (problem.dtype() == DType::bf16) return window_bound(problem) - 0x1p-8;
  return 0.95 * window_bound(problem);
}

/// The largest error of an FFT in f64, over max |x| * |w|_2 + max |y| in its tile. Measured errors
/// reach 2^-50, and narrower types can spare a margin.
inline double wide_transform_error(const Problem& problem) {
  return problem.dtype() == DType::f64 ? 0x1p-49 : 0x1p-45;
}

/// What adds to that, over max |x| * |w|_2, where the square root of a result's terms is given. The
/// rounding errors of a tone reach other frequencies, at which a filter's gain can be that large.
inline double tone_error(double root_of_terms) { return 0x1p-52 * root_of_terms; }

}  // namespace faltung
