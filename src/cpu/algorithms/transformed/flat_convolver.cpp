#include "cpu/algorithms/transformed/flat_convolver.hpp"

namespace faltung::cpu {
namespace {

std::vector<double> list_twiddles(const FlatSignal& flat) {
  const Index order = 2 * flat.length();
  std::vector<double> twiddles((panel_width + flat.columns / panel_width) * 2 * flat.rows);
  for (Index row = 0; row < flat.rows; ++row) {
    // The quarter turn makes the product wrap around with a change of sign.
    const Index power = 4 * frequency_at(row, flat.rows) - 1;
    for (Index number = 0; 2 * number * flat.rows < std::ssize(twiddles); ++number) {
      const Index column = number < panel_width ? number : (number - panel_width) * panel_width;
      const double angle = -2 * std::numbers::pi *
                           std::remainder(double(power * column), double(order)) / double(order);
      twiddles[2 * number * flat.rows + row] = std::cos(angle);
      twiddles[(2 * number + 1) * flat.rows + row] = std::sin(angle);
    }
  }
  return twiddles;
}

}  // namespace

FlatConvolver::FlatConvolver(const FlatSignal& flat, DType dtype, Team& team)
    : flat_(flat),
      element_bytes_(real_bytes_of(dtype)),
      team_(team),
      kernels_(four_step_kernels(dtype)),
      column_roots_(list_roots<double>(2 * flat.rows)),
      row_roots_(list_roots<double>(flat.columns)),
      twiddles_(list_twiddles(flat)),
      image_spectrum_(team.shared.reserve(double(flat.length()), sizeof(double))),
      measures_(team.shared.reserve(double(flat.columns) / panel_width, sizeof(SignalMeasures))) {
  team.own.reserve(double(2 * flat.rows * panel_width), sizeof(double));
}

FlatConvolver::Product FlatConvolver::add_product(bool takes_magnitudes) {
  const auto length = static_cast<double>(flat_.length());
  return {takes_magnitudes, team_.shared.reserve(length, sizeof(double)),
          team_.shared.reserve(length, element_bytes_)};
}

FourStep FlatConvolver::shape() const {
  return {flat_.rows, flat_.columns, column_roots_.data(), row_roots_.data(), twiddles_.data()};
}

template <class Run>
SignalMeasures FlatConvolver::measure_panels(void* workspace, const Run& run) const {
  const std::span measures(measures_.in(workspace).as<SignalMeasures>(),
                           flat_.columns / panel_width);
  team_.for_each_task(std::ssize(measures), workspace, [&](Index panel, void* scratch) {
    measures[panel] = run(panel, static_cast<double*>(scratch));
  });
  SignalMeasures all;
  for (const SignalMeasures& one : measures)
    all = {all.energy + one.energy, std::max(all.peak, one.peak)};
  return all;
}

SignalMeasures FlatConvolver::transform_columns(const Product& product, Pointer signal,
                                                Index length, Pointer spectrum,
                                                void* workspace) const {
  return measure_panels(workspace, [&](Index panel, double* scratch) {
    return kernels_.columns(shape(), signal, length, product.takes_magnitudes, panel,
                            spectrum.as<double>(), scratch);
  });
}

SignalMeasures FlatConvolver::take_filter(const Product& product, Pointer filter,
                                          void* workspace) const {
  return transform_columns(product, filter, flat_.filter_length(),
                           product.filter_spectrum.in(workspace), workspace);
}

FlatConvolver::Measures FlatConvolver::convolve(const Product& product, Pointer image,
                                                bool is_first, void* workspace) const {
  const Pointer spectrum = image_spectrum_.in(workspace);
  const SignalMeasures pixels =
      transform_columns(product, image, flat_.length(), spectrum, workspace);
  // No sum would be of any use.
  if (!std::isfinite(pixels.energy)) return {pixels, pixels};
  team_.for_each_task(flat_.rows / panel_width, workspace, [&](Index panel, void* /*scratch*/) {
    kernels_.multiply_rows(shape(), panel, spectrum.as<double>(),
                           product.filter_spectrum.in(workspace).as<double>(), !is_first);
  });
  return {pixels, measure_panels(workspace, [&](Index panel, double* scratch) {
            return kernels_.columns_back(shape(), spectrum.as<double>(), panel,
                                         product.sums.in(workspace), scratch);
          })};
}

}  // namespace faltung::cpu
