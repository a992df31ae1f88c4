// A vendor's library takes milliseconds to plan for a size that it has not met, which a short
// problem may never repay. A config of ours whose kernels have passed on the layer serves it at
// once.
#pragma once

#include <optional>
#include <span>

#include "planner/request.hpp"
#include "planner/select/candidate_source.hpp"
#include "planner/select/rankings.hpp"

namespace faltung {

/// Whether any sound kernel runs it in far less time than that planning takes.
bool is_shorter_than_planning(const Problem& problem, const Backend& backend);

class TransientSizes {
 public:
  TransientSizes(const DeviceContext& context, const CandidateSource& source, Rankings& rankings)
      : context_(context), source_(source), rankings_(rankings) {}

  /// For a request that may not run. The cost model chooses among the configs that are ready.
  std::optional<Pick> recall(const Problem& problem, const Request& request) const;
  /// Compiles and checks the config that serves most of these sizes of one layer with the fewest
  /// kernels. It times nothing.
  void prepare(std::span<const Problem> problems, const Request& request) const;

 private:
  bool admit(CandidateState& candidate, const Problem& problem, const Request& request,
             const CandidateRecord* passed) const;

  DeviceContext context_;
  const CandidateSource& source_;
  Rankings& rankings_;
};

}  // namespace faltung
