// What the planner and the engine need from one device: memory, a stream and a clock. It knows
// nothing about convolutions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "faltung/device.hpp"
#include "faltung/error.hpp"

namespace faltung {

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// Queues work on the stream it is given.
using Work = std::function<void(Stream)>;

/// Runs recorded work once more, waits for it, and returns the seconds that the device took.
using Replay = std::function<double()>;

/// Safe to share between threads, except that one thread at a time uses own_stream() and record().
class Backend {
 public:
  static constexpr std::size_t allocation_alignment = 256;

  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual Device device() const = 0;
  virtual DeviceInfo info() const = 0;
  /// A benchmark rotates over more data than this, to keep its tensors out of the cache.
  virtual std::size_t cache_bytes_to_defeat() const = 0;

  /// Throws OutOfMemory.
  virtual void* allocate(std::size_t bytes) = 0;
  /// Waits for queued work that may still use the memory.
  virtual void release(void* memory) noexcept = 0;

  // These return when the copy is done.
  virtual void upload(void* to, const void* host, std::size_t bytes) = 0;
  virtual void download(void* host, const void* from, std::size_t bytes) = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;

  /// For tuning, apart from the caller's streams.
  virtual Stream own_stream() = 0;
  virtual void synchronize(Stream stream) = 0;
  /// Work queued under one identity runs in order, and so can share scratch memory.
  virtual std::uintptr_t queue_identity(Stream stream) const = 0;
  /// Prepares work for timing, without the host's cost of launching it where the device allows.
  virtual Replay record(const Work& work) = 0;
};

}  // namespace faltung
