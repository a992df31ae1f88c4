// Memory for work on the back end's own stream. It waits for single streams, since a wait for the
// whole device would spoil a graph that any thread is capturing.
#pragma once

#include "planner/device_context.hpp"
#include "planner/request.hpp"

namespace faltung {

class TuningHeap final : public Heap {
 public:
  /// Under a capture, a framework's allocator would take from the graph's own pool.
  TuningHeap(const DeviceContext& context, const Request& request)
      : backend_(context.backend),
        source_(request.is_beside_capture ? backend_ : context.heap),
        callers_(source_.is_stream_ordered() ? request.busy_stream : std::nullopt) {}

  /// A cache keeps a block for the stream that it was made for, so that is the caller's.
  void* allocate(std::size_t bytes, Stream stream) override {
    void* const memory = source_.allocate(bytes, callers_.value_or(stream));
    try {
      if (callers_) backend_.synchronize(*callers_);
    } catch (...) {
      source_.release(memory);
      throw;
    }
    return memory;
  }

  void release(void* memory) noexcept override {
    try {
      backend_.synchronize(backend_.own_stream());
      source_.release_idle(memory);
    } catch (const std::exception&) {
      source_.release(memory);
    }
  }

 private:
  Backend& backend_;
  Heap& source_;
  std::optional<Stream> callers_;
};

}  // namespace faltung
