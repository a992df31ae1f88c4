// What the devices of one engine share.
#pragma once

#include "faltung/settings.hpp"
#include "runtime/callback_scope.hpp"
#include "runtime/telemetry.hpp"
#include "store/store_cache.hpp"

namespace faltung {

/// Fills what is unset from the environment. Throws InvalidArgument.
Settings complete(Settings settings);

struct EngineContext {
  explicit EngineContext(const Settings& given, int depth = 0);

  /// A callback comes while locks are held. So the calls that it makes itself, as a Python signal
  /// handler may, are served one level deeper, by parts that share nothing but the store.
  const int depth;
  const Settings settings;
  Telemetry telemetry;
  StoreCache store_cache;
};

}  // namespace faltung
