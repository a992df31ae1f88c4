#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/tiling/correlation.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung::cuda {
namespace {

// Bytes in flight hide the wait for memory.
constexpr Index bytes_per_thread = 16;
// With a shorter side, most of a square would be empty.
constexpr Index least_transposed_side = 12;

bool is_plain(const CopyAxis& axis) { return axis.shift == 0 && axis.extent == axis.from_extent; }

bool continues(const CopyAxis& fast, const CopyAxis& slow) {
  return is_plain(fast) && is_plain(slow) && slow.to_stride == fast.to_stride * fast.extent &&
         slow.from_stride == fast.from_stride * fast.extent &&
         slow.bias_stride == fast.bias_stride * fast.extent;
}

// In the order of the destination, so that writes coalesce. Every axis merged saves a division.
int fill_axes(const CopySpec& spec, CopyArguments& arguments) {
  const AxisOrder order = memory_order(spec.to);
  int rank = 0;
  for (int place = spec.to.shape.size() - 1; place >= 0; --place) {
    const int index = order[place];
    const CopyAxis axis{spec.to.shape[index],   effective_stride(spec.to, index),
                        spec.from.shape[index], effective_stride(spec.from, index),
                        spec.shift[index],      index == 1 ? spec.bias_stride.value_or(0) : 0};
    if (axis.extent == 1 && is_plain(axis)) continue;
    if (rank > 0 && continues(arguments.axes[rank - 1], axis)) {
      arguments.axes[rank - 1].extent *= axis.extent;
      arguments.axes[rank - 1].from_extent *= axis.extent;
    } else {
      arguments.axes[rank++] = axis;
    }
  }
  return rank;
}

// The elements that one aligned access can move along an axis, on the side that `stride` names.
int widest_copy_run(const CopyArguments& arguments, int along, Index CopyAxis::* stride,
                    const TensorDesc& desc) {
  const CopyAxis& axis = arguments.axes[along];
  if (axis.*stride != 1) return 1;
  int run = std::min(desc.alignment, TensorDesc::full_alignment) / int(size_of(desc.dtype));
  for (const Index count : {axis.extent, axis.from_extent, axis.shift})
    run = run_dividing(count, run);
  for (const CopyAxis& other : arguments.axes) {
    if (&other != &axis) run = run_dividing(other.*stride, run);
  }
  return run;
}

struct CopyLaunch {
  std::string function;
  Index blocks;
};

// If it gives a launch, it has moved the source's contiguous axis into second place.
std::optional<CopyLaunch> launch_in_squares(const CopySpec& spec, CopyArguments& arguments) {
  auto& axes = arguments.axes;
  CopyAxis* second = std::ranges::find(axes, 1, &CopyAxis::from_stride);
  const auto suits = [](const CopyAxis& axis) {
    return is_plain(axis) && axis.extent < most_position;
  };
  if (axes[0].to_stride != 1 || second == std::begin(axes) || second == std::end(axes) ||
      std::min(axes[0].extent, second->extent) < least_transposed_side ||
      !std::ranges::all_of(axes, suits)) {
    return std::nullopt;
  }
  const Index blocks = arguments.count / axes[0].extent / second->extent *
                       ceil_div<Index>(axes[0].extent, transposed_side) *
                       ceil_div<Index>(second->extent, transposed_side);
  if (blocks > Gpu::most_blocks) return std::nullopt;
  std::rotate(axes + 1, second, second + 1);
  return {{fmt::format("transpose<{}, {}, {}>", device_type(spec.to.dtype),
                       widest_copy_run(arguments, 1, &CopyAxis::from_stride, spec.from),
                       widest_copy_run(arguments, 0, &CopyAxis::to_stride, spec.to)),
           blocks}};
}

CopyLaunch launch_in_runs(const CopySpec& spec, int rank, CopyArguments& arguments) {
  const int run = std::min(widest_copy_run(arguments, 0, &CopyAxis::from_stride, spec.from),
                           widest_copy_run(arguments, 0, &CopyAxis::to_stride, spec.to));
  const Index bytes = arguments.count * Index(size_of(spec.to.dtype));
  arguments.count /= run;
  arguments.axes[0].extent /= run;
  const bool is_small = arguments.count <= std::numeric_limits<unsigned>::max();
  // Two ranks serve all, since spare axes cost little and each variant has to be compiled.
  return {
      fmt::format("copy<{}, {}, {}, {}>", device_type(spec.to.dtype),
                  is_small ? "unsigned" : "faltung::Index", rank <= 3 ? 3 : Dims::capacity, run),
      std::min<Index>(ceil_div(bytes, copy_threads * bytes_per_thread), Gpu::most_blocks)};
}

}  // namespace

Copy plan_copy(Gpu& gpu, const CopySpec& spec) {
  CopyArguments arguments{nullptr, nullptr, nullptr, spec.to.element_count(), {}, spec.epilogue};
  const int rank = fill_axes(spec, arguments);
  const std::optional<CopyLaunch> squares = launch_in_squares(spec, arguments);
  const CopyLaunch launch = squares ? *squares : launch_in_runs(spec, rank, arguments);
  const Kernel kernel =
      gpu.load({"algorithms/copy/copy.cuh", launch.function, "CopyArguments", copy_threads});
  return [kernel, arguments, blocks = launch.blocks](const void* from, void* to, const void* bias,
                                                     Stream stream) {
    CopyArguments filled = arguments;
    filled.from = from;
    filled.to = to;
    filled.bias = bias;
    kernel(blocks, &filled, stream);
  };
}

}  // namespace faltung::cuda
