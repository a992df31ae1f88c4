#include "cuda/runtime/limits.hpp"

#include <algorithm>

namespace faltung::cuda {
namespace {

// The driver tells neither of these. They are per multiprocessor and cycle.
int f32_lanes_of(int architecture) { return architecture <= 80 ? 64 : 128; }

// In f16 with f32 sums.
int tensor_flops_of(int architecture) {
  if (architecture / 10 == 10) return 8192;
  if (architecture == 90) return 4096;
  return architecture == 80 ? 2048 : 1024;
}

// Some integrated GPUs report no clock.
double hertz_of(int kilohertz) { return kilohertz > 0 ? 1e3 * kilohertz : 1.5e9; }

}  // namespace

// The fractions are those that an H200 reaches of its own peaks.
GpuLimits::GpuLimits(const GpuAttributes& attributes)
    : GpuAttributes(attributes),
      cycles_per_second(0.884 * hertz_of(kilohertz)),
      instructions_per_cycle(std::min(3.4, 1.2 * f32_lanes_of(architecture) / 32)),
      tensor_slowdown(std::max(1.0, 4096.0 / tensor_flops_of(architecture))) {
  const double cycles = hertz_of(kilohertz) * multiprocessors;
  const double plain_flops = 2 * f32_lanes_of(architecture) * cycles;
  rates = {0.823 * 2 * hertz_of(memory_kilohertz) * std::max(memory_bus_bits, 64) / 8, plain_flops,
           plain_flops / std::max(f64_ratio, 2), 0.74 * tensor_flops_of(architecture) * cycles};
}

}  // namespace faltung::cuda
