// What the planner and the engine need from one device: memory, a stream and a clock. It knows
// nothing about convolutions.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "faltung/device.hpp"
#include "faltung/error.hpp"
#include "faltung/tensor.hpp"

namespace faltung {

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// Queues work on the stream it is given.
using Work = std::function<void(Stream)>;

struct Sample {
  /// What the device took.
  double seconds;
  /// For how much of that, at most, other programs are known to have held the work up.
  double delay = 0;
  /// What the host took to queue the work, where that is apart from `seconds` and not recorded.
  double queueing = 0;
};

/// Runs recorded work once more, and waits for it.
using Replay = std::function<Sample()>;

/// The seconds that some queued work took. Without `wait` it is absent while the work goes on.
using Stopwatch = std::function<std::optional<double>(bool wait)>;

/// Tells the graphs that streams capture apart.
using GraphId = std::uint64_t;

struct MemoryStatus {
  std::size_t free;
  std::size_t total;
};

struct WorkSize {
  double flops;
  /// Of x and y.
  double image_bytes;
};

/// A source of one device's memory.
class Heap {
 public:
  static constexpr std::size_t allocation_alignment = 256;

  Heap() = default;
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  virtual ~Heap() = default;

  /// For work on `stream`, which may be capturing a graph. Throws OutOfMemory.
  virtual void* allocate(std::size_t bytes, Stream stream) = 0;
  /// Queued work may still use the memory.
  virtual void release(void* memory) noexcept = 0;
  /// The same when none does.
  virtual void release_idle(void* memory) noexcept { release(memory); }
  /// Whether release() leaves that work to the order of its stream, and so need not wait for it.
  virtual bool is_stream_ordered() const { return false; }
  /// What it can hand out although the device counts it as used.
  virtual std::size_t cached_bytes() const { return 0; }
};

/// Looks at results where they lie, after the work on the back end's own stream. That spares
/// copying them all to the host.
class Inspector {
 public:
  virtual ~Inspector() = default;
  virtual std::int64_t count_nans(const void* memory, DType dtype, std::int64_t count) = 0;
  /// Replaces each offset, in elements, by the bits of the element there.
  virtual void gather(const void* memory, DType dtype, std::span<std::int64_t> offsets) = 0;
};

/// Safe to share between threads, except that work on own_stream() and record() need
/// own_stream_mutex().
class Backend : public Heap {
 public:
  virtual Device device() const = 0;
  virtual DeviceInfo info() const = 0;
  /// The model, then "; " and each further thing that a timing depends on.
  virtual std::string fingerprint() const = 0;
  /// The host threads that a plan would be made for now.
  virtual int threads() const { return 1; }
  virtual MemoryStatus memory_status() const = 0;
  /// False if the user has forbidden TF32 for the whole process.
  virtual bool allows_tf32() const { return true; }
  /// Roughly, and on the high side.
  virtual double bytes_per_second() const = 0;
  /// For a half type, and on the high side. Twice the width gets a quarter at most.
  virtual double flops_per_second() const = 0;
  /// A benchmark rotates over more data than this, to keep its tensors out of the cache.
  virtual std::size_t cache_bytes_to_defeat() const = 0;

  /// The largest problem whose race has only short steps, and so fits between a program's calls.
  /// Absent on a device where a race cannot be put off.
  virtual std::optional<WorkSize> largest_deferred_race() const { return std::nullopt; }
  /// Whether planning takes so long that a deferred race does it on other threads.
  virtual bool plans_in_background() const { return false; }
  /// The lines of an exported store that the library holds for devices of its kind.
  virtual std::span<const char* const> shipped_rankings() const { return {}; }
  /// Null if it has none, or cannot make it now.
  virtual Inspector* inspector() { return nullptr; }

  /// Either side may be the host's memory. It follows the stream's work, and returns when done.
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;
  /// Within the device's memory, and without a wait.
  virtual void queue_copy(void* to, const void* from, std::size_t bytes, Stream stream) {
    copy(to, from, bytes, stream);
  }

  /// False if the device's kernels surely cannot use the address in work on that stream.
  virtual bool can_reach(const void* /*address*/, Stream /*stream*/) const { return true; }

  /// For tuning, apart from the caller's streams.
  virtual Stream own_stream() = 0;
  /// Holding it also keeps the timings of other threads from disturbing this one's.
  std::mutex& own_stream_mutex() { return own_stream_mutex_; }
  virtual void synchronize(Stream stream) = 0;
  virtual void synchronize_all() noexcept = 0;
  /// Work queued under one identity runs in order, and so can share scratch memory.
  virtual std::uintptr_t queue_identity(Stream stream) const = 0;

  /// The graph that the stream is capturing, if any.
  virtual std::optional<GraphId> capture_on(Stream /*stream*/) const { return std::nullopt; }
  /// Expires once that graph can never run again.
  virtual std::weak_ptr<void> watch_capture(Stream /*stream*/) { return {}; }

  /// While the result lives, this thread's allocations and waits spoil no graph's capture.
  virtual std::shared_ptr<void> leave_captures_alone() { return nullptr; }

  /// The host's clock, in seconds.
  virtual double now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
  }
  /// The seconds for which this process has kept cores busy.
  virtual double busy_seconds() const { return double(std::clock()) / CLOCKS_PER_SEC; }
  /// Prepares work for timing, without the host's cost of launching it where the device allows.
  virtual Replay record(const Work& work) = 0;
  /// The same without a graph: the work is queued anew each time, on any stream.
  virtual Replay record_as_calls(const Work& work, Stream /*stream*/) { return record(work); }
  /// Queues work once, and waits for nothing.
  virtual Stopwatch run_timed(const Work& work, Stream stream) = 0;

 private:
  std::mutex own_stream_mutex_;
};

}  // namespace faltung
