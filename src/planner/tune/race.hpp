// One race: plan and time the candidates with a chance, and check the fastest until one is right.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "planner/tune/pruning_policy.hpp"
#include "planner/tune/test_runner.hpp"

namespace faltung {

struct RaceResult {
  std::vector<CandidateRecord> candidates;
  Pick winner;
};

class Race {
 public:
  /// Candidates come in the cost model's order. One with parts comes planned, and one may come with
  /// a time or a bar from an earlier race. Those `left_out` only go into the result.
  Race(const DeviceContext& context, Problem problem, std::vector<CandidateState> candidates,
       std::vector<CandidateRecord> left_out);

  /// Throws OutOfMemory when the race's own tensors do not fit, and Error when all candidates end
  /// up out. After Paused it may run again, and then goes on.
  RaceResult run(const Request& request);

 private:
  void plan_ahead();
  /// Absent when it has a handover, and more candidates need plans.
  std::optional<RaceResult> advance();
  /// Those with a time that fit the limit.
  std::vector<CandidateState*> by_time();
  PruningPolicy pruning();
  void plan(CandidateState& candidate);
  bool time_wave(TestRunner& runner);
  void plan_wave(const std::vector<CandidateState*>& wave);
  void time_planned(const std::vector<CandidateState*>& wave, TestRunner& runner);
  void hold_finals(TestRunner& runner);
  bool casts_doubt(const CandidateState& candidate, const CandidateState& leader) const;
  RaceResult finish(const CandidateState& leader);

  DeviceContext context_;
  Problem problem_;
  Request request_;
  std::vector<CandidateState> candidates_;
  std::vector<CandidateRecord> left_out_;
  std::set<const CandidateState*> finalled_;
  /// What their times may be at best.
  std::map<const CandidateState*, double> disturbed_;
  double spent_seconds_ = 0;
};

}  // namespace faltung
