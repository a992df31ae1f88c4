// Takes single candidates for one problem from a config to a plan that fits and is right. It times
// nothing.
#pragma once

#include <functional>

#include "planner/request.hpp"
#include "planner/select/candidate_source.hpp"
#include "planner/select/rankings.hpp"

namespace faltung {

class CandidateEvaluator {
 public:
  using PartSolver = std::function<Pick(const Problem& part, const Request& request)>;

  /// `own` is the problem's ranking, or null. `keep_verdict` enters the outcome of a check in it.
  CandidateEvaluator(const DeviceContext& context, const Problem& problem, const Request& request,
                     const RankingPtr& own,
                     std::function<void(const CandidateRecord&)> keep_verdict, PartSolver solve)
      : context_(context),
        problem_(problem),
        request_(request),
        own_(own),
        keep_verdict_(std::move(keep_verdict)),
        solve_(std::move(solve)) {}

  /// Leaves the candidate with a plan that fits the limit, or out with a reason.
  void prepare(CandidateState& candidate, const Pin& pin);
  /// Prepares it, and checks it unless the ranking says that it has passed. If it cannot be run
  /// here, it is admitted only if the conformance tests cover it. With a record of having `passed`
  /// on another size, such a one needs no check, and nor does one that had the same kernels there.
  bool admit(CandidateState& candidate, const Pin& pin, const CandidateRecord* passed = nullptr);

  /// Memory ran short, or a candidate could not be checked.
  bool was_hindered() const { return was_hindered_; }

 private:
  void plan_with_parts(CandidateState& candidate, const Pin& pin);
  bool is_covered(const CandidateState& candidate) const;
  bool is_trusted(const CandidateState& candidate, const CandidateRecord& passed) const;
  std::string reason_to_distrust(const CandidateState& candidate) const;
  void check(CandidateState& candidate);

  DeviceContext context_;
  const Problem& problem_;
  const Request& request_;
  const RankingPtr& own_;
  std::function<void(const CandidateRecord&)> keep_verdict_;
  PartSolver solve_;
  bool was_hindered_ = false;
};

}  // namespace faltung
