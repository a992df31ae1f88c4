// A device's parts without an engine, for tests that drive algorithms or the planner themselves.
#pragma once

#include "engine/commons.hpp"
#include "planner/examiner.hpp"
#include "planner/planner.hpp"
#include "runtime/environment.hpp"

namespace faltung::test {

/// Remembers nothing.
inline Commons& storeless() {
  static Commons commons({.store = {.folder = ""}});
  return commons;
}

/// Compiling is most of a GPU test's time, so runs may share their kernels in a folder.
inline KernelCache& compiled_kernels() {
  static Commons commons({.store = {.folder = environment("FALTUNG_TEST_KERNELS").value_or("")}});
  return commons.archive;
}

struct Workbench {
  explicit Workbench(Backend& backend, Registry registry = {})
      : workspace(backend, backend, {}),
        site{backend, backend, workspace, storeless().telemetry, storeless().settings.interrupt},
        planner(site, std::move(registry), storeless().archive, 64) {}

  /// Whether the plan fails the check that the planner gives a winner.
  bool bars(const Problem& problem, const ExecutablePtr& plan) const {
    Runner runner{.standing = {}, .plan = plan};
    Examiner(site, problem).check(runner);
    return runner.standing.outcome == Outcome::barred;
  }

  Workspace workspace;
  Site site;
  Planner planner;
};

}  // namespace faltung::test
