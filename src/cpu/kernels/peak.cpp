// The arithmetic ceiling that CPU kernels are held against: multiply-adds on registers alone.
#include <omp.h>

#include <algorithm>
#include <chrono>

#include "faltung/device.hpp"
#include "runtime/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/peak.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {

// Returns the floating-point operations done.
double spin_multiply_adds(int rounds) {
  namespace hn = hwy::HWY_NAMESPACE;
  // Enough independent chains to cover the latency of every unit.
  constexpr int chains = 12;
  const hn::ScalableTag<float> tag;
  // Volatile, so that the compiler can neither work out the result nor drop it.
  volatile float opaque = 0.5F;
  const auto factor = hn::Set(tag, opaque);
  hn::Vec<decltype(tag)> sums[chains];
#pragma GCC unroll 12
  for (auto& sum : sums) sum = hn::Set(tag, opaque);
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (auto& sum : sums) sum = hn::MulAdd(sum, factor, factor);
  }
#pragma GCC unroll 12
  for (const auto& sum : sums) opaque = hn::GetLane(sum);
  return 2.0 * rounds * chains * static_cast<double>(hn::Lanes(tag));
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung {
namespace cpu {

HWY_EXPORT(spin_multiply_adds);

namespace {

double spin() { return HWY_DYNAMIC_DISPATCH(spin_multiply_adds)(5'000'000); }

}  // namespace
}  // namespace cpu

double measure_cpu_peak() {
  double best = 0;
  for (int sample = 0; sample < 20; ++sample) {
    double flops = 0;
    const auto start = std::chrono::steady_clock::now();
#pragma omp parallel reduction(+ : flops) num_threads(team_size())
    flops += cpu::spin();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, flops / seconds.count());
  }
  return best;
}

}  // namespace faltung
#endif
