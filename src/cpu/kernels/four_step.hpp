// The product of two long real signals modulo x^length + 1, by the four-step FFT in f64. A signal's
// second half is folded into the imaginary part, and the result is taken as a matrix. Its columns
// are transformed side by side, and after the twiddle factors so are its rows.
#pragma once

#include "cpu/kernels/loops.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cpu {

/// A kernel takes this many columns or rows, which are whole vectors on every target.
inline constexpr Index panel_width = 16;

/// Both sides are smooth_size's of panel_width. The signals' length is twice their product.
struct FourStep {
  Index rows;
  Index columns;
  /// list_roots of twice the rows, and of the columns.
  const double* column_roots;
  const double* row_roots;
  /// The twiddle factors of each column of the first panel, and then of each panel's first column.
  /// A column has its real parts and then its imaginary parts, in the order of the transform.
  const double* twiddles;
};

struct SignalMeasures {
  double energy = 0;
  double peak = 0;
};

/// A spectrum has a double for each value of a signal. `scratch` holds one panel of it.
struct FourStepKernels {
  /// The signal counts as zeros from `length` on, which is a multiple of the columns.
  SignalMeasures (*columns)(const FourStep& shape, Pointer signal, Index length,
                            bool takes_magnitudes, Index panel, double* spectrum, double* scratch);
  /// Finishes both transforms, and leaves their product, with its rows transformed back, in
  /// `image`. A filter that has been through it `is_finished`.
  void (*multiply_rows)(const FourStep& shape, Index panel, double* image, double* filter,
                        bool is_finished);
  SignalMeasures (*columns_back)(const FourStep& shape, const double* spectrum, Index panel,
                                 Pointer signal, double* scratch);
};

/// For signals in f32 or f64.
FourStepKernels four_step_kernels(DType dtype);

}  // namespace faltung::cpu
