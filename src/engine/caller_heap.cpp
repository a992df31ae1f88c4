#include "engine/caller_heap.hpp"

#include <algorithm>
#include <bit>

#include "problem/checked.hpp"

namespace faltung {

CallerHeap::CallerHeap(Backend& backend, const Allocator& allocator)
    : backend_(backend),
      allocator_(allocator),
      is_stream_ordered_(allocator.allocate && allocator.is_stream_ordered &&
                         allocator.is_stream_ordered(backend.device())) {}

void* CallerHeap::allocate(std::size_t bytes, Stream stream) {
  if (!allocator_.allocate) return backend_.allocate(bytes, stream);
  void* memory = nullptr;
  try {
    memory = allocator_.allocate(bytes, backend_.device(), stream);
  } catch (const std::exception& error) {
    throw OutOfMemory(
        fmt::format("the allocator cannot allocate {} bytes: {}", bytes, error.what()));
  }
  if (memory == nullptr)
    throw OutOfMemory(fmt::format("the allocator cannot allocate {} bytes", bytes));
  if (const auto bits = reinterpret_cast<std::uintptr_t>(memory);
      bits % allocation_alignment != 0) {
    allocator_.release(memory, backend_.device());
    reject("the allocator returned memory aligned to {} bytes, expected {}",
           std::uintptr_t{1} << std::countr_zero(bits), allocation_alignment);
  }
  return memory;
}

std::size_t CallerHeap::cached_bytes() const {
  if (!allocator_.allocate || !allocator_.cached_bytes) return 0;
  return std::min(allocator_.cached_bytes(backend_.device()), backend_.memory_status().total);
}

void CallerHeap::release(void* memory) noexcept {
  if (allocator_.allocate && !is_abandoned_ && !is_stream_ordered_) backend_.synchronize_all();
  release_idle(memory);
}

void CallerHeap::release_idle(void* memory) noexcept {
  if (!allocator_.allocate) {
    backend_.release(memory);
  } else if (!is_abandoned_) {
    try {
      allocator_.release(memory, backend_.device());
    } catch (...) {  // NOLINT(bugprone-empty-catch): leaking the block is better than aborting.
    }
  }
}

}  // namespace faltung
