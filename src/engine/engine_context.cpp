#include "engine/engine_context.hpp"

#include <algorithm>
#include <utility>

namespace faltung {
namespace {

thread_local int present_depth = 0;

class CallbackScope {
 public:
  explicit CallbackScope(int depth)
      : outer_(std::exchange(present_depth, std::max(present_depth, depth + 1))) {}
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;
  ~CallbackScope() { present_depth = outer_; }

 private:
  int outer_;
};

template <class Result, class... Arguments>
void track(std::function<Result(Arguments...)>& callback, int depth) {
  if (!callback) return;
  callback = [inner = std::move(callback), depth](Arguments... arguments) {
    const CallbackScope scope(depth);
    return inner(arguments...);
  };
}

Settings with_tracked_callbacks(Settings settings, int depth) {
  // A log that convolves would otherwise never end.
  if (depth > 0) {
    settings.log = nullptr;
    settings.interrupt = nullptr;
  }
  track(settings.log, depth);
  track(settings.interrupt, depth);
  track(settings.allocator.allocate, depth);
  track(settings.allocator.release, depth);
  track(settings.allocator.cached_bytes, depth);
  return settings;
}

}  // namespace

int callback_depth() noexcept { return present_depth; }

EngineContext::EngineContext(const Settings& given, int depth)
    : depth(depth),
      settings(with_tracked_callbacks(complete(given), depth)),
      telemetry(settings.log),
      store_cache(settings.store, telemetry) {}

}  // namespace faltung
