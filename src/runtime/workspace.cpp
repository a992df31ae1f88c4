#include "runtime/workspace.hpp"

namespace faltung {

Workspace::Lease Workspace::lease(Stream stream, std::size_t bytes) {
  Lease lease;
  if (bytes > 0) {
    lease.slot_.reset(&take_slot(backend_.queue_identity(stream)));
    lease.slot_->memory.grow_to(bytes);
  }
  return lease;
}

Workspace::Slot& Workspace::take_slot(std::uintptr_t queue) {
  const std::scoped_lock lock(mutex_);
  for (Slot& slot : slots_) {
    if (slot.queue == queue && !slot.taken.exchange(true)) return slot;
  }
  Slot& slot = slots_.emplace_back(backend_, queue);
  slot.taken = true;
  return slot;
}

}  // namespace faltung
