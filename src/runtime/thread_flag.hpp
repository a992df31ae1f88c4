// Limits on planning that hold for all that a thread calls, down to the vendors' libraries.
#pragma once

#include <utility>

namespace faltung {

template <class Tag>
class ThreadFlag {
 public:
  /// Sets it for this thread, during its life.
  explicit ThreadFlag(bool is_on = true) : outer_(std::exchange(value(), is_on)) {}
  ThreadFlag(const ThreadFlag&) = delete;
  ThreadFlag& operator=(const ThreadFlag&) = delete;
  ~ThreadFlag() { value() = outer_; }

  static bool holds() { return value(); }

 private:
  static bool& value() {
    thread_local bool is_on = false;
    return is_on;
  }

  bool outer_;
};

/// The thread takes only the kernels that are there already.
using NoCompiling = ThreadFlag<struct NoCompilingTag>;
/// The thread may capture a graph. Meanwhile no thread of the program can wait for the device.
using MayCapture = ThreadFlag<struct MayCaptureTag>;

}  // namespace faltung
