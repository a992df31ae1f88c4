// One device's rankings: those in memory, over those in the store. One thread at a time.
#pragma once

#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "planner/checker.hpp"
#include "planner/request.hpp"
#include "planner/site.hpp"
#include "runtime/lru.hpp"
#include "store/archive.hpp"

namespace faltung {

inline constexpr double infinity = std::numeric_limits<double>::infinity();

using RankingPtr = std::shared_ptr<const Ranking>;

/// Puts the timed ones first, by time, and leaves the others in their order.
void sort_standings(std::vector<Standing>& standings);

/// Whether it has passed today's check on its problem.
inline bool is_checked(const Standing& standing) { return standing.checked_by >= checker_version; }

/// Whether a time that was disturbed could change the pick.
bool is_in_doubt(const std::vector<Standing>& standings);

/// Null if the ranking is null or lacks that config of that algorithm.
const Standing* find_standing(const RankingPtr& ranking, const Standing& candidate);

class Rankings {
 public:
  Rankings(const Site& site, Archive& archive, std::size_t most_layers)
      : site_(site), archive_(archive), layers_(most_layers) {}

  RankingKey key_of(const Problem& problem, const Request& request) const;

  /// Null if there is none. One in memory that `serves` spares a look at the store, where another
  /// process may have left a better one.
  RankingPtr exact(const RankingKey& key, const Archive::Filter& serves);
  /// Of the rankings of other problems of the layer within `radius` that `serves` accepts.
  RankingPtr nearest(const RankingKey& key, double radius, const Archive::Filter& serves);

  RankingPtr keep(Ranking ranking);
  /// Records what a check found out about one candidate.
  RankingPtr amend(const RankingKey& key, const Standing& standing);
  void forget() { layers_.clear(); }

 private:
  std::vector<RankingPtr>& shapes_of(const LayerKey& key);
  RankingPtr remember(Ranking ranking);

  Site site_;
  Archive& archive_;
  Lru<std::string, std::vector<RankingPtr>> layers_;
};

}  // namespace faltung
