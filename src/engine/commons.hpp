// What the devices of one engine share.
#pragma once

#include "faltung/settings.hpp"
#include "runtime/telemetry.hpp"
#include "store/archive.hpp"

namespace faltung {

/// Fills what is unset from the environment. Throws InvalidArgument.
Settings complete(Settings settings);

struct Commons {
  explicit Commons(const Settings& given)
      : settings(complete(given)), telemetry(settings.log), archive(settings.store, telemetry) {}

  const Settings settings;
  Telemetry telemetry;
  Archive archive;
};

}  // namespace faltung
