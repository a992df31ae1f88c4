// Scratch memory for one device: grow-only buffers per stream, shared by all layers.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

#include "runtime/memory.hpp"

namespace faltung {

class Workspace {
  struct Slot {
    Slot(Backend& backend, std::uintptr_t queue) : queue(queue), memory(backend) {}
    std::uintptr_t queue;
    Memory memory;
    std::atomic<bool> taken = false;
  };
  struct GiveBack {
    void operator()(Slot* slot) const { slot->taken = false; }
  };

 public:
  /// Holds a buffer while one run is being queued. The stream's order protects it after that.
  class Lease {
   public:
    void* data() const { return slot_ ? slot_->memory.data() : nullptr; }

   private:
    friend class Workspace;
    std::unique_ptr<Slot, GiveBack> slot_;
  };

  explicit Workspace(Backend& backend) : backend_(backend) {}

  /// Threads that use one stream at the same moment get a buffer each.
  Lease lease(Stream stream, std::size_t bytes);

 private:
  Slot& take_slot(std::uintptr_t queue);

  Backend& backend_;
  std::mutex mutex_;
  std::list<Slot> slots_;
};

}  // namespace faltung
