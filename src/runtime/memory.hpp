// An owned block of a device's memory.
#pragma once

#include <cstddef>
#include <memory>

#include "runtime/backend.hpp"

namespace faltung {

class Memory {
 public:
  Memory() = default;
  /// Throws OutOfMemory.
  Memory(Heap& heap, std::size_t bytes, Stream stream = {})
      : block_(bytes == 0 ? nullptr : static_cast<std::byte*>(heap.allocate(bytes, stream)),
               Release{&heap, bytes}) {}

  std::byte* data() const { return block_.get(); }
  std::size_t size() const { return block_ ? block_.get_deleter().bytes : 0; }

 private:
  struct Release {
    Heap* heap;
    std::size_t bytes;
    void operator()(std::byte* block) const { heap->release(block); }
  };

  std::unique_ptr<std::byte, Release> block_{nullptr, Release{}};
};

}  // namespace faltung
