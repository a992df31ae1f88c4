#include "support/host_copy.hpp"

#include "cpu/kernels/activation.hpp"
#include "problem/element.hpp"

namespace faltung::test {
namespace {

template <class Element>
void copy(const CopySpec& spec, const Element* from, Element* to, const Element* bias) {
  for (std::int64_t number = 0; number < spec.to.element_count(); ++number) {
    std::int64_t rest = number;
    std::int64_t to_offset = 0;
    std::int64_t from_offset = 0;
    bool present = true;
    double value = 0;
    for (int axis = 0; axis < spec.to.shape.size(); ++axis) {
      const std::int64_t index = rest % spec.to.shape[axis];
      const std::int64_t source = index - spec.shift[axis];
      rest /= spec.to.shape[axis];
      to_offset += index * spec.to.strides[axis];
      from_offset += source * spec.from.strides[axis];
      present = present && source >= 0 && source < spec.from.shape[axis];
      if (axis == 1 && spec.bias_stride) value = bias[index * *spec.bias_stride];
    }
    if (present) value += spec.epilogue.alpha * from[from_offset];
    if (spec.epilogue.beta != 0) value += spec.epilogue.beta * to[to_offset];
    to[to_offset] =
        narrow_to<Element>(cpu::activate({.activation = spec.epilogue.activation}, value));
  }
}

}  // namespace

Copy plan_host_copy(const CopySpec& spec) {
  return [spec](const void* from, void* to, const void* bias, Stream) {
    visit_element(spec.to.dtype, [&]<class Element>(Element) {
      copy(spec, static_cast<const Element*>(from), static_cast<Element*>(to),
           static_cast<const Element*>(bias));
    });
  };
}

}  // namespace faltung::test
