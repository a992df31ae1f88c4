// A device's parts without an engine, for tests that drive algorithms or the planner themselves.
#pragma once

#include "engine/commons.hpp"
#include "planner/planner.hpp"

namespace faltung::test {

/// Remembers nothing.
inline Commons& storeless() {
  static Commons commons({.store = {.folder = ""}});
  return commons;
}

struct Workbench {
  explicit Workbench(Backend& backend, Registry registry = {})
      : workspace(backend, backend, {}),
        planner(
            {backend, backend, workspace, storeless().telemetry, storeless().settings.interrupt},
            std::move(registry), storeless().archive, 64) {}

  Workspace workspace;
  Planner planner;
};

}  // namespace faltung::test
