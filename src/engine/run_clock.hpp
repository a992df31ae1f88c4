// Adds up the time of runs, without making any of them wait. Safe to share between threads.
#pragma once

#include <deque>
#include <mutex>

#include "runtime/backend.hpp"

namespace faltung {

class RunClock {
 public:
  void add(Stopwatch stopwatch) {
    const std::scoped_lock lock(mutex_);
    running_.push_back(std::move(stopwatch));
    collect(most_running);
  }

  /// Waits for the runs that are still going.
  double seconds() {
    const std::scoped_lock lock(mutex_);
    collect(0);
    return seconds_;
  }

 private:
  static constexpr std::size_t most_running = 4096;

  void collect(std::size_t may_remain) {
    for (; !running_.empty(); running_.pop_front()) {
      const std::optional<double> taken = running_.front()(running_.size() > may_remain);
      if (!taken) return;
      seconds_ += *taken;
    }
  }

  std::mutex mutex_;
  std::deque<Stopwatch> running_;
  double seconds_ = 0;
};

}  // namespace faltung
