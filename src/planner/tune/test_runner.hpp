// Runs plans of one problem on tensors of its own, in workspace that counts against the budget.
#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "planner/device_context.hpp"
#include "planner/select/candidate_source.hpp"
#include "planner/tune/rotation.hpp"
#include "planner/tune/tuning_heap.hpp"
#include "planner/verify/checker.hpp"

namespace faltung {

/// Those that TestRunner::check will need.
void compute_references_ahead(const Problem& problem,
                              const std::shared_ptr<References>& references);

class TestRunner {
 public:
  /// Waits until no other thread is timing or checking on the device. Throws OutOfMemory when there
  /// is no room for the tensors.
  TestRunner(const DeviceContext& context, const Problem& problem, const Request& request);

  /// Lets other threads time and check during `work`, which must not use the device.
  void yield_during(const std::function<void()>& work);

  /// Its runs share one buffer, which lasts until a call with a larger need. Throws OutOfMemory.
  void make_room(std::size_t workspace_bytes);
  /// One run on the next set of tensors. It makes room for that.
  Work work_of(const Executable& plan, bool prepares_filter);
  /// Marks the candidate as checked, or bars it and says so in the log.
  void check(CandidateState& candidate);

 private:
  Verdict verdict_on(const Executable& plan);

  DeviceContext context_;
  std::unique_lock<std::mutex> lock_;
  /// As it was before the tensors took their share of the free memory.
  std::size_t budget_;
  TuningHeap heap_;
  TestTensors test_tensors_;
  std::optional<Rotation> rotation_;
  std::optional<Checker> checker_;
  Workspace::Lease scratch_;
};

}  // namespace faltung
