// Keeps what is queued on a stream from starting, so that the GPU never waits for the host in
// between.
#pragma once

#include <memory>

#include "cuda/runtime/driver.hpp"

namespace faltung::cuda {

class StreamHold {
 public:
  explicit StreamHold(Stream stream);
  StreamHold(const StreamHold&) = delete;
  StreamHold& operator=(const StreamHold&) = delete;
  ~StreamHold() { release(); }

  /// It also ends by itself after some milliseconds, since the work may wait for the stream.
  void release();
  /// For a stream that has run on.
  double seconds_since_end() const;

 private:
  struct State;
  static void wait(void* shared);

  std::shared_ptr<State> state_;
};

}  // namespace faltung::cuda
