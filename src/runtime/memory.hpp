// An owned block of a device's memory.
#pragma once

#include <cstddef>
#include <memory>

#include "runtime/backend.hpp"

namespace faltung {

class Memory {
 public:
  explicit Memory(Backend& backend, std::size_t bytes = 0) : block_(nullptr, Release{&backend}) {
    grow_to(bytes);
  }

  std::byte* data() const { return block_.get(); }
  std::size_t size() const { return size_; }

  /// Loses the contents. The old block goes first, so that the two never count together.
  void grow_to(std::size_t bytes) {
    if (bytes <= size_) return;
    block_.reset();
    size_ = 0;
    block_.reset(static_cast<std::byte*>(block_.get_deleter().backend->allocate(bytes)));
    size_ = bytes;
  }

 private:
  struct Release {
    Backend* backend;
    void operator()(std::byte* block) const { backend->release(block); }
  };

  std::unique_ptr<std::byte, Release> block_;
  std::size_t size_ = 0;
};

}  // namespace faltung
