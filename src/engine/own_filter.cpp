#include "engine/own_filter.hpp"

#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung {

OwnFilter::OwnFilter(Backend& backend, ExecutablePtr plan, const TensorDesc& desc, const void* w,
                     void* workspace, Stream stream)
    : plan_(std::move(plan)) {
  if (const std::size_t bytes = plan_->prepared_bytes(); bytes > 0) {
    memory_ = Memory(backend, bytes, stream);
    plan_->prepare(w, memory_.data(), workspace, stream);
    backend.synchronize(stream);
  } else if (desc.element_count() > 0) {
    // A view keeps its strides, which may be negative.
    const auto size = static_cast<std::int64_t>(size_of(desc.dtype));
    const Reach reach = reach_of(desc);
    origin_ = round_up<std::int64_t>(-reach.begin * size, Heap::allocation_alignment);
    memory_ = Memory(backend, checked_add(origin_, reach.end * size), stream);
    backend.copy(memory_.data() + origin_ + reach.begin * size,
                 static_cast<const std::byte*>(w) + reach.begin * size,
                 (reach.end - reach.begin) * size, stream);
  }
}

void OwnFilter::run(const Tensors& tensors, void* workspace, Stream stream) const {
  Tensors own = tensors;
  own.w = memory_.data() + origin_;
  plan_->run_prepared(own, workspace, stream);
}

}  // namespace faltung
