#include "engine/engine_context.hpp"

#include <utility>

namespace faltung {
namespace {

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

EngineContext::EngineContext(const Settings& given, int depth)
    : depth(depth),
      settings(with_tracked_callbacks(complete(given), depth)),
      telemetry(settings.log),
      store_cache(settings.store, telemetry) {}

}  // namespace faltung
