#include "cuda/tiling/cost_estimate.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cuda/device/window.hpp"
#include "cuda/runtime/cost_model.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr int registers_per_multiprocessor = 65536;
constexpr int most_registers = 255;
constexpr int threads_per_multiprocessor = 1536;
constexpr int most_resident_blocks = 12;
constexpr int reserved_shared_bytes = 1024;
constexpr double l2_bytes_per_cycle = 28;
// For a warp that has the multiprocessor to itself.
constexpr double cycles_per_trip = 900;
constexpr double cycles_per_instruction = 2.5;
// Partials that outgrow the L2 cache cost more than the blocks that they add can gain.
constexpr double most_partials_of_l2 = 0.51;

// Few threads add to each sum, one partial after another.
constexpr double seconds_per_split = 4e-9;

// The longest, and more where others come close, since they never overlap perfectly.
double blend(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time;
  return std::cbrt(sum);
}

}  // namespace

Cost operator+(const Cost& a, const Cost& b) {
  return {a.instructions + b.instructions, a.cache_cycles + b.cache_cycles,
          a.tensor_cycles + b.tensor_cycles, a.bytes + b.bytes, a.trips + b.trips};
}

Cost operator*(double times, const Cost& cost) {
  return {times * cost.instructions, times * cost.cache_cycles, times * cost.tensor_cycles,
          times * cost.bytes, times * cost.trips};
}

double waiting_trips(const Cost& cost) {
  return cost.trips +
         (cost.instructions * cycles_per_instruction + 4 * cost.tensor_cycles) / cycles_per_trip;
}

Cost in_turns(const Cost& cost, int warps, const GpuLimits& limits) {
  const double computing =
      std::max({cost.instructions / limits.instructions_per_cycle, cost.cache_cycles,
                cost.tensor_cycles * limits.tensor_slowdown});
  return cost +
         Cost{.trips = warps * (cost.bytes / l2_bytes_per_cycle + computing) / cycles_per_trip};
}

int resident_blocks(const Block& block, const GpuLimits& limits) {
  if (block.registers > most_registers || block.threads > 1024) return 0;
  // Each quarter of a multiprocessor has its own registers, and takes whole warps.
  const int threads = round_up(block.threads, 4 * warp_size);
  return std::min({most_resident_blocks, threads_per_multiprocessor / block.threads,
                   registers_per_multiprocessor / threads / round_up(block.registers, 8),
                   (limits.shared_bytes_per_block + reserved_shared_bytes) /
                       (block.shared_bytes + reserved_shared_bytes)});
}

double seconds_of(const CostEstimate& estimate, double bytes, const GpuLimits& limits) {
  const Cost& cost = estimate.cost;
  const double blocks = std::ceil(estimate.blocks / limits.multiprocessors);
  const double warps = blocks * estimate.block.threads / warp_size;
  const double waves = std::max(1.0, blocks / resident_blocks(estimate.block, limits));
  const double alone = waiting_trips(cost) * cycles_per_trip;
  const double cycles =
      blend({warps * cost.instructions / limits.instructions_per_cycle, warps * cost.cache_cycles,
             warps * cost.tensor_cycles * limits.tensor_slowdown,
             warps * cost.bytes / l2_bytes_per_cycle, (waves + std::ceil(waves)) / 2 * alone,
             bytes / limits.rates.bytes * limits.cycles_per_second});
  return launch_seconds + cycles / limits.cycles_per_second + estimate.other_seconds;
}

CostEstimate split(const LongSum& sum, const GpuLimits& limits) {
  const Index slots = Index{resident_blocks(sum.block, limits)} * limits.multiprocessors;
  const Index most =
      std::clamp(static_cast<Index>(most_partials_of_l2 * limits.l2_bytes / sum.partial_bytes),
                 Index{1}, sum.rounds);
  const Index least = std::min(most, (sum.rounds - 1) / sum.most_rounds + 1);
  CostEstimate best{};
  double best_seconds = std::numeric_limits<double>::infinity();
  for (const Index blocks : {Index{0}, slots / 2, slots, 2 * slots, 4 * slots}) {
    const Index rounds = ceil_div(sum.rounds, std::clamp(blocks / sum.blocks, least, most));
    const Index splits = ceil_div(sum.rounds, rounds);
    const double adding = splits > 1 || sum.always_has_partials
                              ? packing_seconds(double(splits) * sum.partial_bytes, limits) +
                                    double(splits) * seconds_per_split
                              : 0;
    const CostEstimate estimate{double(sum.blocks * splits), sum.block,
                                double(rounds) * sum.per_round + sum.per_block, adding,
                                int(splits)};
    const double seconds = seconds_of(estimate, 0, limits);
    if (seconds < best_seconds) {
      best = estimate;
      best_seconds = seconds;
    }
  }
  return best;
}

double packing_seconds(double bytes, const GpuLimits& limits) {
  // Its launch overlaps the other kernel.
  return launch_seconds / 2 + 3 * bytes / limits.rates.bytes;
}

}  // namespace faltung::cuda
