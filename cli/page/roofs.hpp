// The two rates that bound a layer's speed on a device.
#pragma once

#include "faltung/faltung.hpp"

namespace faltung::cli {

struct Roofs {
  double bytes_per_second = 0;
  double flops = 0;
};

/// A vector holds half as many doubles, and the half types are computed in f32.
inline double cpu_peak_for(DType dtype, double f32_peak) {
  return dtype == DType::f64 ? f32_peak / 2 : f32_peak;
}

/// For the type and the math flags of `problem`. It stores nothing.
Roofs measure_roofs(const Problem& problem, Device device);

}  // namespace faltung::cli
