// All that an engine keeps for one device. Plans share it, so that they outlive their engine.
#pragma once

#include <memory>

#include "faltung/engine.hpp"
#include "planner/planner.hpp"
#include "runtime/memory.hpp"
#include "runtime/workspace.hpp"

namespace faltung {

struct DeviceState {
  DeviceState(std::unique_ptr<Backend> opened, Registry registry)
      : backend(std::move(opened)), planner(*backend, std::move(registry)), workspace(*backend) {}

  /// `tensors` have been checked against the plan's problem.
  void run(const Executable& plan, const Tensors& tensors, Stream stream) {
    plan.run(tensors, workspace.lease(stream, plan.workspace_bytes()).data(), stream);
  }

  std::unique_ptr<Backend> backend;
  Planner planner;
  Workspace workspace;
};

struct Plan::State {
  std::shared_ptr<DeviceState> device;
  Problem problem;
  Candidate candidate;
  ExecutablePtr executable;
};

struct Buffer::State {
  std::shared_ptr<DeviceState> device;
  Memory memory;
};

}  // namespace faltung
