// A device's parts without an engine, for tests that drive algorithms or the planner themselves.
#pragma once

#include "engine/engine_context.hpp"
#include "planner/planner.hpp"
#include "planner/tune/test_runner.hpp"
#include "runtime/environment.hpp"

namespace faltung::test {

/// Remembers nothing.
inline EngineContext& storeless() {
  static EngineContext engine_context({.store = {.folder = ""}});
  return engine_context;
}

/// Compiling is most of a GPU test's time, so runs may share their kernels in a folder.
inline KernelCache& compiled_kernels() {
  static EngineContext engine_context(
      {.store = {.folder = environment("FALTUNG_TEST_KERNELS").value_or("")}});
  return engine_context.store_cache;
}

struct Workbench {
  explicit Workbench(Backend& backend, Registry registry = {})
      : workspace(backend, backend, {}),
        context{backend, backend, workspace, storeless().telemetry, storeless().settings.interrupt},
        planner(context, std::move(registry), storeless().store_cache, 64) {}

  /// Whether the plan fails the check that the planner gives a winner.
  bool bars(const Problem& problem, const ExecutablePtr& plan) const {
    CandidateState candidate{.record = {}, .plan = plan};
    TestRunner(context, problem, {}).check(candidate);
    return candidate.record.outcome == Outcome::barred;
  }

  Workspace workspace;
  DeviceContext context;
  Planner planner;
};

}  // namespace faltung::test
