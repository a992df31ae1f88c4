// Work on threads beside the program. It yields to the program's own threads, calls none of its
// callbacks, and ends before the process does.
#pragma once

#include <functional>
#include <memory>
#include <stop_token>

namespace faltung {

/// Marks what this thread does during its life as background work, which `stop` can end.
class BackgroundScope {
 public:
  explicit BackgroundScope(std::stop_token stop);
  BackgroundScope(const BackgroundScope&) = delete;
  BackgroundScope& operator=(const BackgroundScope&) = delete;
  ~BackgroundScope();

 private:
  std::stop_token stop_;
};

/// Null outside background work.
const std::stop_token* background_stop() noexcept;

/// Throws Interrupted in background work that has been told to end.
void stop_background_if_asked();

/// For a thread of the library's own, since it cannot be undone.
void lower_own_priority();

/// How many cores the background work of the whole process may keep busy.
int background_cores();

/// Holds one of those cores.
using CoreLease = std::shared_ptr<void>;
/// Throws Interrupted.
CoreLease wait_for_core(const std::stop_token& stop);
/// Null if all are taken.
CoreLease take_idle_core();

/// A thread that waits for NVRTC's parser inside NVRTC cannot be stopped, so it waits here first.
/// Throws Interrupted.
std::shared_ptr<void> wait_for_parser(const std::stop_token& stop);

/// While the result lives, an exit calls `end` before it destroys any library's static objects.
std::shared_ptr<void> call_on_exit(std::function<void()> end);

}  // namespace faltung
