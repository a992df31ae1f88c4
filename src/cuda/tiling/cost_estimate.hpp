// Predicts a kernel's time from what its warps do. It only has to bring the best configs into the
// first few.
#pragma once

#include <limits>

#include "cuda/runtime/gpu.hpp"
#include "problem/geometry.hpp"

namespace faltung::cuda {

/// Of one warp.
struct Cost {
  double instructions = 0;
  /// Cycles of the multiprocessor's L1 cache and shared memory, and of its tensor cores.
  double cache_cycles = 0;
  double tensor_cycles = 0;
  /// To and from the L2 cache, in whole sectors.
  double bytes = 0;
  /// Waits for global memory, one after another.
  double trips = 0;
};

Cost operator+(const Cost& a, const Cost& b);
Cost operator*(double times, const Cost& cost);

/// How long a warp takes that has the multiprocessor to itself, in waits for global memory.
double waiting_trips(const Cost& cost);

/// For a block that loads, computes and stores in turn. Unless other blocks share its
/// multiprocessor, nothing overlaps, so each warp also waits while the others use memory and the
/// cores.
Cost in_turns(const Cost& cost, int warps, const GpuLimits& limits);

/// One product of the tensor cores that is one chunk deep.
inline constexpr double cycles_per_chunk = 0.8;

struct Block {
  int threads;
  /// Per thread, at a guess.
  int registers;
  int shared_bytes = 0;
};

/// 0 if the block does not fit.
int resident_blocks(const Block& block, const GpuLimits& limits);

struct CostEstimate {
  double blocks;
  Block block;
  Cost cost;
  /// Of the kernels before and after it.
  double other_seconds = 0;
  /// Into how many parts a gradient's sum is cut.
  int splits = 1;
};

/// `bytes` is the size of the tensors, which have to pass through memory once.
double seconds_of(const CostEstimate& estimate, double bytes, const GpuLimits& limits);

/// A sum whose blocks each go through some of its rounds.
struct LongSum {
  /// For one split.
  Index blocks;
  Block block;
  Index rounds;
  Cost per_round;
  Cost per_block;
  /// What one split writes.
  double partial_bytes;
  /// Whether even one split has several partials.
  bool always_has_partials = false;
  /// For one split, as far as memory allows.
  Index most_rounds = std::numeric_limits<Index>::max();
};

/// With as many splits as suit the GPU.
CostEstimate split(const LongSum& sum, const GpuLimits& limits);

/// The time of a kernel that packs a filter into this many bytes.
double packing_seconds(double bytes, const GpuLimits& limits);

}  // namespace faltung::cuda
