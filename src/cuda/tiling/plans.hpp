// The plans that our tiled kernels share: one for sweeps and one for gradients.
#pragma once

#include <fmt/format.h>

#include <array>
#include <bit>
#include <optional>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/streaming/totals.hpp"
#include "cuda/tiling/correlation.hpp"
#include "cuda/tiling/cost_estimate.hpp"

namespace faltung::cuda {

/// "function<Element, Shape{...}>", for a shape that consists of ints.
template <class Shape>
std::string instance_of(std::string_view function, DType dtype, const Shape& shape) {
  static_assert(std::has_unique_object_representations_v<Shape>);
  const auto values = std::bit_cast<std::array<int, sizeof(Shape) / sizeof(int)>>(shape);
  return fmt::format("{}<{}, {}{{{}}}>", function, device_type(dtype), Shape::name,
                     fmt::join(values, ","));
}

/// The elements from each output to what beta multiplies.
inline Index old_offset_of(const Tensors& tensors, DType dtype) {
  return offset_from_output(tensors, old_output_of(tensors), dtype);
}

/// One config of a kernel on one problem.
template <class Shape>
struct KernelLayout {
  Shape shape;
  Tiling tiling;
  CostEstimate estimate;
};

struct Launch {
  std::string_view header;
  std::string function;
  CostEstimate estimate;
  /// For a sweep that leaves moments: those of each channel in each of its images.
  Index moment_images = 0;
  Index moment_slots = 0;
  SummingWalk walk = {};
};

/// For a sweep in which that many warps store a tile of outputs together.
Launch with_moments_by_tile(Launch launch, const Tiling& tiling, int warps);

/// They give the side outputs of a sweep whose moments have that many images and slots.
MomentTotals totals_of_sweep(Gpu& gpu, const Correlation& c, Index images, Index slots);

/// A kernel that packs the filter, a thread for each word.
struct Packing {
  std::string function;
  Index words;
  int word_bytes;
  /// Empty for that of the sweep.
  std::string_view header = {};
  int shared_bytes = 0;
};

/// What plan_sweep and plan_gradient return.
class GatedPlan : public Executable {
 public:
  /// As run_prepared(), for kernels that heed a Gate.
  virtual void run_gated(Gate gate, const Tensors& tensors, void* workspace,
                         Stream stream) const = 0;
};

ExecutablePtr plan_sweep(Gpu& gpu, const Correlation& correlation, const Tiling& tiling,
                         const Launch& launch, const std::optional<Packing>& packing = {});

/// The order of weights that a gradient's kernel writes best.
enum class PartialOrder : std::uint8_t { any, channels_last };

struct GradientTraits {
  PartialOrder order = PartialOrder::any;
  /// Whether it can sum the bias gradient on the way.
  bool sums_bias = true;
  /// Whether even a single partial goes through the workspace.
  bool always_has_partials = false;
  /// Whether the kernel takes dy in the place of x, and x in that of dy.
  bool swaps_images = false;
};

/// Whether writing input channels side by side straight into this filter is slower than a second
/// kernel that reorders them.
bool scatters_channels(const Filter& filter, double weights);

/// For a filter or bias gradient. It fills in the partials of `arguments`.
ExecutablePtr plan_gradient(Gpu& gpu, const Problem& problem, const GradientArguments& arguments,
                            const Launch& launch, const GradientTraits& traits = {});

/// Adds up the `count` partials of a filter gradient that `sum` writes as its output, with no
/// workspace, alpha or beta. They are laid out like a packed dw, in the compute type.
ExecutablePtr plan_partials(Gpu& gpu, const Problem& problem, int count, const ExecutablePtr& sum);

/// From each of those to the next, in weights.
Index partial_stride_of(const Problem& problem);

/// With one partial for each split, one lane and one job.
GradientArguments gradient_arguments(const Correlation& correlation, const Tiling& tiling,
                                     const CostEstimate& estimate);

/// What one partial of a filter gradient takes.
double partial_bytes_of(const Correlation& correlation);

/// The threads of a block that take different vectors of channels, out of this many.
int count_lanes(int vectors, int threads);

}  // namespace faltung::cuda
