#include "problem/layout.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "problem/checked.hpp"

namespace faltung {
namespace {

AxisOrder order_of(Layout layout, int rank) {
  AxisOrder order{};
  std::iota(order.begin(), order.end(), 0);
  if (rank < 3) return order;
  int* const first = order.data();
  if (layout == Layout::nhwc || layout == Layout::ohwi) {
    std::rotate(first + 1, first + 2, first + rank);
  } else if (layout == Layout::hwio) {
    std::swap(order[0], order[1]);
    std::rotate(first, first + 2, first + rank);
  }
  return order;
}

TensorDesc packed_in(DType dtype, const Dims& shape, const AxisOrder& order) {
  TensorDesc desc{dtype, shape, shape};
  std::int64_t stride = 1;
  for (int place = shape.size() - 1; place >= 0; --place) {
    desc.strides[order[place]] = stride;
    stride = checked_mul(stride, std::max<std::int64_t>(shape[order[place]], 1));
  }
  return desc;
}

}  // namespace

TensorDesc TensorDesc::packed(DType dtype, const Dims& shape, Layout layout) {
  return packed_in(dtype, shape, order_of(layout, shape.size()));
}

AxisOrder memory_order(const TensorDesc& desc) {
  const auto slowness = [&](int axis) {
    const bool moves = axis < desc.shape.size() && effective_stride(desc, axis) != 0;
    return moves ? std::abs(desc.strides[axis]) : std::numeric_limits<std::int64_t>::max();
  };
  AxisOrder order = order_of(Layout::nchw, 0);
  // An insertion sort: it is stable and, unlike std::stable_sort, allocates nothing.
  for (int sorted = 1; sorted < desc.shape.size(); ++sorted) {
    for (int at = sorted; at > 0 && slowness(order[at]) > slowness(order[at - 1]); --at) {
      std::swap(order[at], order[at - 1]);
    }
  }
  return order;
}

bool is_packed(const TensorDesc& desc, Layout layout) {
  TensorDesc packed = TensorDesc::packed(desc.dtype, desc.shape, layout);
  packed.alignment = desc.alignment;
  return packed == desc;
}

Layout nearest_layout(const TensorDesc& desc) {
  const int last = desc.shape.size() - 1;
  if (desc.shape[1] <= 1 || desc.strides[1] == 0) return Layout::nchw;
  for (int axis = 2; axis <= last; ++axis) {
    const std::int64_t stride = std::abs(effective_stride(desc, axis));
    if (stride != 0 && stride <= std::abs(desc.strides[1])) return Layout::nchw;
  }
  return is_packed(desc, Layout::nchw) ? Layout::nchw : Layout::nhwc;
}

TensorDesc packed_like(const TensorDesc& desc) {
  return packed_in(desc.dtype, desc.shape, memory_order(desc));
}

Reach reach_of(const TensorDesc& desc) {
  Reach reach{0, 1};
  for (int axis = 0; axis < desc.shape.size(); ++axis) {
    if (desc.shape[axis] == 0) return {};
    const std::int64_t distance = checked_mul(desc.shape[axis] - 1, desc.strides[axis]);
    reach.begin = checked_add(reach.begin, std::min<std::int64_t>(distance, 0));
    reach.end = checked_add(reach.end, std::max<std::int64_t>(distance, 0));
  }
  return reach;
}

}  // namespace faltung
