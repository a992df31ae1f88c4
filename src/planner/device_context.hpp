// What the planner works with on one device.
#pragma once

#include <functional>

#include "faltung/error.hpp"
#include "faltung/problem.hpp"
#include "runtime/backend.hpp"
#include "runtime/background.hpp"
#include "runtime/telemetry.hpp"
#include "runtime/workspace.hpp"

namespace faltung {

struct DeviceContext {
  Backend& backend;
  /// For the planner's own tensors.
  Heap& heap;
  Workspace& workspace;
  Telemetry& telemetry;
  const std::function<bool()>& interrupt;

  void stop_if_asked() const {
    if (background_stop() != nullptr) return stop_background_if_asked();
    if (interrupt && interrupt()) throw Interrupted("the choice of an algorithm was interrupted");
  }

  void log(const Problem& problem, std::string_view message) const {
    telemetry.log(problem, backend.device(), message);
  }
};

/// The claim of a run that has no fallback.
inline Claim firm_claim_for(const Problem& problem) {
  return problem.options().math.deterministic ? Claim::repeatable : Claim::firm;
}

}  // namespace faltung
