// Runs plans of one problem on tensors of its own, in workspace that counts against the budget.
#pragma once

#include <optional>

#include "planner/checker.hpp"
#include "planner/roster.hpp"
#include "planner/rotation.hpp"
#include "planner/site.hpp"

namespace faltung {

class Examiner {
 public:
  /// Throws OutOfMemory when there is no room for the tensors.
  Examiner(const Site& site, const Problem& problem);

  /// Its runs share one buffer, which lasts until a call with a larger need. Throws OutOfMemory.
  void make_room(std::size_t workspace_bytes);
  /// One run on the next set of tensors. It makes room for that.
  Work work_of(const Executable& plan, bool prepares_filter);
  /// Marks the runner as checked, or bars it and says so in the log.
  void check(Runner& runner);

 private:
  Verdict check_output(const Executable& plan);
  Verdict check_bias(const Executable& plan);

  Site site_;
  /// As it was before the tensors took their share of the free memory.
  std::size_t budget_;
  Trial trial_;
  std::optional<Rotation> rotation_;
  std::optional<Checker> checker_;
  Workspace::Lease scratch_;
};

}  // namespace faltung
