// What the two hosts of pointwise.cuh share.
#pragma once

#include "algorithm/algorithm.hpp"
#include "cuda/algorithms/pointwise/matrices.hpp"
#include "cuda/runtime/gpu.hpp"
#include "cuda/tiling/correlation.hpp"
#include "cuda/tiling/cost_estimate.hpp"

namespace faltung::cuda {

inline constexpr int most_pointwise_columns = 256;
inline constexpr int most_pointwise_buffers = 8;
inline constexpr int pointwise_registers = 168;
/// A shorter split spends most of its time on its partial.
inline constexpr int least_split_rounds = 4;

/// Refuses a GPU or a type for which the kernel has no instructions.
CorrelationOffer offer_product(const Problem& problem, const GpuLimits& limits);

/// The problem, or that with a copy of its filter, which in f32 must be contiguous along the sum.
Problem with_loadable_filter(const Problem& problem);

/// `plan` is for `inner`, which the above has given.
ExecutablePtr after_filter_copy(Gpu& gpu, const Problem& problem, const Problem& inner,
                                ExecutablePtr plan);

/// Of even tiles with up to `most` each.
int even_columns(int all_columns, int most);

/// Whether a thread moves less than 16 bytes at a time.
bool is_narrow(const Sheet& sheet, int element_bytes);

/// Empty if the kernel can load a and b.
std::string refusal_to_load(const Matrices& matrices, int element_bytes);

/// Of the block's mean warp. Nothing overlaps the writing.
Cost job_cost(const PointwiseShape& shape, int rounds, int element_bytes);

/// The matrices and the epilogue.
PointwiseArguments arguments_of(const Problem& problem, const Matrices& matrices);

/// Of those two.
void set_addresses(PointwiseArguments& arguments, const Tensors& tensors, Pass pass, DType dtype);

}  // namespace faltung::cuda
