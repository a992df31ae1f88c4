#include "engine/own_filter.hpp"

#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung {

FilterCopy::FilterCopy(Backend& backend, const TensorDesc& desc, const void* w, Stream stream) {
  if (desc.element_count() == 0) return;
  const auto size = static_cast<std::int64_t>(size_of(desc.dtype));
  const Reach reach = reach_of(desc);
  origin_ = round_up<std::int64_t>(-reach.begin * size, Heap::allocation_alignment);
  memory_ = Memory(backend, checked_add(origin_, reach.end * size), stream);
  backend.copy(memory_.data() + origin_ + reach.begin * size,
               static_cast<const std::byte*>(w) + reach.begin * size,
               (reach.end - reach.begin) * size, stream);
}

OwnFilter::OwnFilter(Backend& backend, ExecutablePtr plan, const TensorDesc& desc, const void* w,
                     void* workspace, Stream stream)
    : plan_(std::move(plan)), prepared_(backend, plan_->prepared_bytes(), stream) {
  if (prepared_.size() == 0) {
    copy_.emplace(backend, desc, w, stream);
    return;
  }
  plan_->prepare(w, prepared_.data(), workspace, stream);
  backend.synchronize(stream);
}

void OwnFilter::run(const Tensors& tensors, void* workspace, Stream stream) const {
  Tensors own = tensors;
  own.w = copy_ ? copy_->data() : prepared_.data();
  plan_->run_prepared(own, workspace, stream);
}

}  // namespace faltung
