#include <fmt/core.h>

#include <limits>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/kernels/arguments.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung::cuda {
namespace {

constexpr int threads = 256;
constexpr int elements_per_thread = 4;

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

}  // namespace

Copy plan_copy(Gpu& gpu, const CopySpec& spec) {
  CopyArguments arguments{nullptr, nullptr, nullptr, spec.to.element_count(), {}, spec.epilogue};
  // Two ranks serve all, since spare axes cost little and each variant has to be compiled.
  const int rank = fill_axes(spec, arguments) <= 3 ? 3 : Dims::capacity;
  const bool is_small = arguments.count <= std::numeric_limits<unsigned>::max();
  const Kernel kernel = gpu.load({"copy.cuh",
                                  fmt::format("copy<{}, {}, {}>", device_type(spec.to.dtype),
                                              is_small ? "unsigned" : "faltung::Index", rank),
                                  "CopyArguments", threads});
  const std::int64_t blocks = std::min<std::int64_t>(
      ceil_div<Index>(arguments.count, Index{threads} * elements_per_thread), Gpu::most_blocks);
  return [=](const void* from, void* to, const void* bias, Stream stream) {
    CopyArguments filled = arguments;
    filled.from = from;
    filled.to = to;
    filled.bias = bias;
    kernel(blocks, &filled, stream);
  };
}

}  // namespace faltung::cuda
