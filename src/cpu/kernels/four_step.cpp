// In a spectrum, a vector's worth of rows lie side by side in the lanes, column after column.
#include "cpu/kernels/four_step.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/four_step.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/kernels/fft-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

class FourStepPanel {
 public:
  template <class Real>
  static SignalMeasures columns(const FourStep& shape, Pointer signal, Index length,
                                bool takes_magnitudes, Index panel, double* spectrum,
                                double* scratch) {
    Meter meter;
    const auto load = [&](Index at) HWY_ATTR {
      const auto values = at < length ? meter.add(read(signal.as<Real>() + at)) : hn::Zero(Tag());
      return takes_magnitudes ? hn::Abs(values) : values;
    };
    for (Index row = 0; row < shape.rows; ++row) {
      for (Index first = 0; first < panel_width; first += lanes) {
        const Index at = row * shape.columns + panel * panel_width + first;
        Value{load(at), load(at + shape.rows * shape.columns)}
            .turned<true>(shape.column_roots + 2 * row)
            .store(scratch + in_panel(shape, row, first));
      }
    }
    for (Index first = 0; first < panel_width; first += lanes) {
      transform<false>(column_signal(shape, scratch, first));
      for (Index row = 0; row < shape.rows; row += lanes) {
        transpose(scratch + in_panel(shape, row, first),
                  spectrum + in_spectrum(shape, row, panel * panel_width + first));
      }
    }
    return meter.measures();
  }

  static void multiply_rows(const FourStep& shape, Index panel, double* image, double* filter,
                            bool is_finished) {
    for (Index row = panel * panel_width; row < (panel + 1) * panel_width; row += lanes) {
      const Signal<double> own = row_signal(shape, image, row);
      const Signal<double> other = row_signal(shape, filter, row);
      if (!is_finished) {
        twiddle<false>(shape, row, other.data);
        transform<false>(other);
      }
      twiddle<false>(shape, row, own.data);
      transform<false>(own);
      for (Index at = 0; at < own.length * own.stride; at += own.stride)
        Value::load(own.data + at).turned<false>(Value::load(other.data + at)).store(own.data + at);
      transform<true>(own);
      twiddle<true>(shape, row, own.data);
    }
  }

  template <class Real>
  static SignalMeasures columns_back(const FourStep& shape, const double* spectrum, Index panel,
                                     Pointer signal, double* scratch) {
    for (Index first = 0; first < panel_width; first += lanes) {
      for (Index row = 0; row < shape.rows; row += lanes) {
        transpose(spectrum + in_spectrum(shape, row, panel * panel_width + first),
                  scratch + in_panel(shape, row, first));
      }
      transform<true>(column_signal(shape, scratch, first));
    }
    Meter meter;
    const Index half = shape.rows * shape.columns;
    const double scale = 1 / double(half);
    for (Index row = 0; row < shape.rows; ++row) {
      for (Index first = 0; first < panel_width; first += lanes) {
        const Value value = Value::load(scratch + in_panel(shape, row, first))
                                .turned<false>(shape.column_roots + 2 * row)
                                .times(scale);
        Real* const to = signal.as<Real>() + row * shape.columns + panel * panel_width + first;
        write(meter.add(value.real), to);
        write(meter.add(value.imaginary), to + half);
      }
    }
    return meter.measures();
  }

 private:
  using Value = Complex<double>;
  using Tag = Value::Tag;
  using Floats = hn::Rebind<float, Tag>;
  static constexpr Index lanes = Value::lanes;

  struct Meter {
    HWY_INLINE hn::Vec<Tag> add(hn::Vec<Tag> values) {
      energy = hn::MulAdd(values, values, energy);
      peak = hn::Max(peak, hn::Abs(values));
      return values;
    }
    HWY_INLINE SignalMeasures measures() const {
      return {hn::GetLane(hn::SumOfLanes(Tag(), energy)), hn::GetLane(hn::MaxOfLanes(Tag(), peak))};
    }

    HWY_INLINE Meter() : energy(hn::Zero(Tag())), peak(hn::Zero(Tag())) {}
    hn::Vec<Tag> energy;
    hn::Vec<Tag> peak;
  };

  static HWY_INLINE hn::Vec<Tag> read(const double* from) { return hn::LoadU(Tag(), from); }
  static HWY_INLINE hn::Vec<Tag> read(const float* from) {
    return hn::PromoteTo(Tag(), hn::LoadU(Floats(), from));
  }
  static HWY_INLINE void write(hn::Vec<Tag> values, double* to) { hn::StoreU(values, Tag(), to); }
  static HWY_INLINE void write(hn::Vec<Tag> values, float* to) {
    hn::StoreU(hn::DemoteTo(Floats(), values), Floats(), to);
  }

  // Of the vector with those columns of the panel, and with those rows.
  static Index in_panel(const FourStep& shape, Index row, Index first_column) {
    return 2 * (first_column * shape.rows + row * lanes);
  }
  static Index in_spectrum(const FourStep& shape, Index first_row, Index column) {
    return 2 * (first_row * shape.columns + column * lanes);
  }

  static Signal<double> column_signal(const FourStep& shape, double* scratch, Index first) {
    return {scratch + in_panel(shape, 0, first), shape.rows, 2 * lanes, shape.column_roots, 8};
  }
  static Signal<double> row_signal(const FourStep& shape, double* spectrum, Index first) {
    return {spectrum + in_spectrum(shape, first, 0), shape.columns, 2 * lanes, shape.row_roots, 4};
  }

  template <bool Back>
  static void transform(const Signal<double>& signal) {
    transform_signal<Back>(signal, signal.length, signal.root_stride);
  }

  // A square of complex values.
  static HWY_INLINE void transpose(const double* HWY_RESTRICT from, double* HWY_RESTRICT to) {
    for (Index one = 0; one < lanes; ++one) {
      for (Index part = 0; part < 2 * lanes; part += lanes) {
        for (Index other = 0; other < lanes; ++other)
          to[2 * lanes * one + part + other] = from[2 * lanes * other + part + one];
      }
    }
  }

  template <bool Back>
  static void twiddle(const FourStep& shape, Index row, double* values) {
    const auto factor = [&](Index number) HWY_ATTR {
      const double* const real = shape.twiddles + 2 * number * shape.rows + row;
      return Value{hn::LoadU(Tag(), real), hn::LoadU(Tag(), real + shape.rows)};
    };
    for (Index panel = 0; panel < shape.columns / panel_width; ++panel) {
      const Value coarse = factor(panel_width + panel);
      for (Index column = 0; column < panel_width; ++column, values += 2 * lanes)
        Value::load(values).turned<Back>(coarse.turned<false>(factor(column))).store(values);
    }
  }
};

template <class Real>
FourStepKernels four_step_kernels_of() {
  return {FourStepPanel::columns<Real>, FourStepPanel::multiply_rows,
          FourStepPanel::columns_back<Real>};
}

}  // namespace

FourStepKernels describe_four_step(DType dtype) {
  return dtype == DType::f64 ? four_step_kernels_of<double>() : four_step_kernels_of<float>();
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_four_step);

FourStepKernels four_step_kernels(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(describe_four_step)(dtype);
}

}  // namespace faltung::cpu
#endif
