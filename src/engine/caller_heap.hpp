// Takes memory from the caller's allocator if there is one, and otherwise from the device.
#pragma once

#include "faltung/settings.hpp"
#include "runtime/backend.hpp"

namespace faltung {

class CallerHeap final : public Heap {
 public:
  CallerHeap(Backend& backend, const Allocator& allocator);

  void* allocate(std::size_t bytes, Stream stream) override;
  void release(void* memory) noexcept override;
  void release_idle(void* memory) noexcept override;
  bool is_stream_ordered() const override { return is_stream_ordered_; }
  std::size_t cached_bytes() const override;
  /// From now on the caller's allocator may be gone, so its memory is not given back.
  void abandon() { is_abandoned_ = true; }

 private:
  Backend& backend_;
  const Allocator& allocator_;
  bool is_stream_ordered_;
  bool is_abandoned_ = false;
};

}  // namespace faltung
