// Questions about where a tensor's elements lie in memory.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "faltung/tensor.hpp"

namespace faltung {

/// Axes from the slowest in memory to the fastest. Entries past the rank are unused.
using AxisOrder = std::array<int, Dims::capacity>;

AxisOrder memory_order(const TensorDesc& desc);

bool is_packed(const TensorDesc& desc, Layout layout);

/// nhwc when the channels vary faster than space, otherwise nchw.
Layout nearest_layout(const TensorDesc& desc);

/// The same tensor without gaps or broadcasts, with its axes in the same order in memory.
TensorDesc packed_like(const TensorDesc& desc);

/// The offsets, in elements from the first element, that a tensor reaches: [begin, end).
struct Reach {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

Reach reach_of(const TensorDesc& desc);

/// The largest power of two, up to full_alignment, that divides an address.
inline int alignment_of(const void* address) {
  return 1 << std::countr_zero(reinterpret_cast<std::uintptr_t>(address) |
                               TensorDesc::full_alignment);
}

/// The stride of an axis, or 0 where it addresses nothing and so may hold any value.
inline std::int64_t effective_stride(const TensorDesc& desc, int axis) {
  return desc.shape[axis] > 1 ? desc.strides[axis] : 0;
}

/// Calls `visit` with `origin` plus the offset of each element, in their order in memory.
template <class Visit>
void for_each_offset(const TensorDesc& desc, std::int64_t origin, const Visit& visit) {
  const AxisOrder order = memory_order(desc);
  const auto walk = [&](const auto& self, int place, std::int64_t offset) -> void {
    const std::int64_t count = desc.shape[order[place]];
    const std::int64_t stride = desc.strides[order[place]];
    if (place + 1 == desc.shape.size()) {
      for (std::int64_t index = 0; index < count; ++index) visit(offset + index * stride);
    } else {
      for (std::int64_t index = 0; index < count; ++index)
        self(self, place + 1, offset + index * stride);
    }
  };
  if (desc.element_count() > 0) walk(walk, 0, origin);
}

/// With the alignment that its address has.
inline TensorDesc describe(const TensorView& view) {
  return {view.desc.dtype, view.desc.shape, view.desc.strides, alignment_of(view.data)};
}

}  // namespace faltung
