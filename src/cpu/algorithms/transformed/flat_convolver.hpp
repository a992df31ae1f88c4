// Convolves two flat signals by the four-step FFT, on a team's threads.
#pragma once

#include <vector>

#include "cpu/algorithms/transformed/flat_signal.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {

class FlatConvolver {
 public:
  /// What is kept of one filter, and of its latest convolution.
  struct Product {
    /// Of both operands. That gives S, the sum of the magnitudes of a result's terms.
    bool takes_magnitudes;
    Ledger::Entry filter_spectrum;
    Ledger::Entry sums;
  };

  struct Measures {
    SignalMeasures image;
    SignalMeasures sums;
  };

  /// It takes its memory from the team, and keeps a reference to that.
  FlatConvolver(const FlatSignal& flat, DType dtype, Team& team);
  Product add_product(bool takes_magnitudes);

  /// The filter has filter_length() values.
  SignalMeasures take_filter(const Product& product, Pointer filter, void* workspace) const;
  /// `is_first` with this filter.
  Measures convolve(const Product& product, Pointer image, bool is_first, void* workspace) const;
  /// Eight bytes for each value, which are free between two convolutions.
  Pointer spare_room(void* workspace) const { return image_spectrum_.in(workspace); }

 private:
  FourStep shape() const;
  SignalMeasures transform_columns(const Product& product, Pointer signal, Index length,
                                   Pointer spectrum, void* workspace) const;
  template <class Run>
  SignalMeasures measure_panels(void* workspace, const Run& run) const;

  FlatSignal flat_;
  Index element_bytes_;
  Team& team_;
  FourStepKernels kernels_;
  std::vector<double> column_roots_;
  std::vector<double> row_roots_;
  std::vector<double> twiddles_;
  Ledger::Entry image_spectrum_;
  Ledger::Entry measures_;
};

}  // namespace faltung::cpu
