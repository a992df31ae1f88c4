// Takes single candidates for one problem from a config to a plan that fits and is right. It times
// nothing.
#pragma once

#include <functional>

#include "planner/rankings.hpp"
#include "planner/request.hpp"
#include "planner/roster.hpp"

namespace faltung {

class Tryout {
 public:
  using PartSolver = std::function<Pick(const Problem& part, const Request& request)>;

  /// `own` is the problem's ranking, or null. `record` enters the outcome of a check in it.
  Tryout(const Site& site, const Problem& problem, const Request& request, const RankingPtr& own,
         std::function<void(const Standing&)> record, PartSolver solve)
      : site_(site),
        problem_(problem),
        request_(request),
        own_(own),
        record_(std::move(record)),
        solve_(std::move(solve)) {}

  /// Leaves the runner with a plan that fits the limit, or out with a reason.
  void prepare(Runner& runner, const Pin& pin);
  /// Prepares it, and checks it unless the ranking says that it has passed. If it cannot be run
  /// here, it is admitted only if the conformance tests cover it.
  bool admit(Runner& runner, const Pin& pin);

  /// Memory ran short, or a candidate could not be checked.
  bool was_hindered() const { return was_hindered_; }

 private:
  void plan_with_parts(Runner& runner, const Pin& pin);
  void check(Runner& runner);

  Site site_;
  const Problem& problem_;
  const Request& request_;
  const RankingPtr& own_;
  std::function<void(const Standing&)> record_;
  PartSolver solve_;
  bool was_hindered_ = false;
};

}  // namespace faltung
