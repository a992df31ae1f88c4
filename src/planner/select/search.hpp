// One selection: from the ranking of the problem itself, from that of a near shape, from a race, or
// from the cost model, whichever comes first under the request.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "planner/request.hpp"
#include "planner/select/candidate_evaluator.hpp"
#include "planner/select/candidate_source.hpp"
#include "planner/select/rankings.hpp"
#include "planner/tune/race.hpp"
#include "runtime/thread_flag.hpp"

namespace faltung {

class Search {
 public:
  Search(const DeviceContext& context, const CandidateSource& source, Rankings& rankings,
         const Problem& problem, Request request);
  Search(const Search&) = delete;
  Search& operator=(const Search&) = delete;

  /// Keeps the pin. Throws Error when no candidate gives right results.
  Pick decide();
  /// For a request that may not run: the pick of a ranking, if one applies.
  std::optional<Pick> recall();
  /// After that: whether it has met a ranking, and the Pick::obstacle of a finished one.
  bool has_met_ranking() const { return has_met_ranking_; }
  const std::string& obstacle() const { return obstacle_; }
  /// The problem's own ranking, after a race if it needs one. Without timing, the cost model's
  /// estimates stand in for times, and the effort says so.
  RankingPtr rank();
  /// The plan of one candidate. Throws Error, also if it fails the check.
  ExecutablePtr rebuild(const CandidateRecord& record);
  /// Adds what decide() is likely to compile, unless a ranking will serve. It runs nothing.
  void foresee(std::vector<Compilation>& compilations);

 private:
  bool may_time() const { return request_.may_time(); }
  /// Times differ from run to run, and so would a pick that went by them.
  bool goes_by_times() const { return !problem_.options().math.deterministic; }
  /// Whether a race under the request could add nothing to the ranking.
  bool suffices(const Ranking& ranking) const;
  bool is_complete(const Ranking& ranking, Select mode) const;
  bool has_own_ranking() const { return own_ && suffices(*own_); }
  /// Of the ranking that a race would leave.
  Select effort() const { return own_ ? std::max(own_->effort, request_.mode) : request_.mode; }
  RankingPtr near_ranking();
  std::optional<Pick> recall_from(const RankingPtr& ranking);
  Pick solve_part(const Problem& part, const Request& request);
  std::string origin_in(const Ranking& ranking) const;
  void foresee(const std::vector<CandidateState>& candidates,
               std::vector<Compilation>& compilations);
  std::optional<Pick> follow_own_ranking();
  std::optional<Pick> follow_near_ranking();
  bool admit_as_ranked(CandidateState& candidate, const CandidateRecord& record);
  std::optional<Pick> follow(const Ranking& ranking, bool settles_for_any);
  Pick follow_cost_model();
  CandidateState likeliest_winner();
  std::unique_ptr<Race> enter_first_round();
  std::unique_ptr<Race> enter_race();
  Pick tune();
  Pick tune_within_memory();

  DeviceContext context_;
  const CandidateSource& source_;
  Rankings& rankings_;
  const Problem& problem_;
  Request request_;
  MayCapture may_capture_{request_.may_capture && request_.may_run};
  Pin pin_;
  RankingKey key_;
  RankingPtr own_;
  CandidateEvaluator evaluator_;
  bool lacked_room_to_tune_ = false;
  bool is_recalling_ = false;
  bool has_met_ranking_ = false;
  std::string obstacle_;
};

}  // namespace faltung
