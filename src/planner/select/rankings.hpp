// One device's rankings: those in memory, over those in the store. Safe to share between
// threads.
#pragma once

#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "planner/device_context.hpp"
#include "planner/request.hpp"
#include "planner/select/shipped_rankings.hpp"
#include "planner/verify/checker.hpp"
#include "runtime/lru.hpp"
#include "store/store_cache.hpp"

namespace faltung {

inline constexpr double infinity = std::numeric_limits<double>::infinity();

using RankingPtr = std::shared_ptr<const Ranking>;

/// Puts the timed ones first, by time, and leaves the others in their order.
void sort_candidates(std::vector<CandidateRecord>& candidates);

/// Whether it has passed today's check on its problem.
inline bool is_checked(const CandidateRecord& record) {
  return record.checked_by >= checker_version;
}

/// Whether a time that was disturbed could change the pick.
bool is_in_doubt(const std::vector<CandidateRecord>& candidates);

/// Null if the ranking is null or lacks that config of that algorithm.
const CandidateRecord* find_candidate(const RankingPtr& ranking, const CandidateRecord& candidate);

class Rankings {
 public:
  Rankings(const DeviceContext& context, const Registry& registry, StoreCache& store_cache,
           std::size_t most_layers);

  RankingKey key_of(const Problem& problem, const Request& request) const;

  /// Null if there is none. One in memory that `serves` spares a look at the store, where another
  /// process may have left a better one.
  RankingPtr exact(const RankingKey& key, const Request& request, const StoreCache::Filter& serves);
  /// Of the rankings of other problems of the layer, the nearest that `serves` accepts and the
  /// request may follow.
  RankingPtr near(const RankingKey& key, const Problem& problem, const Request& request,
                  const StoreCache::Filter& serves);

  /// A first round's gives way to a finished race that has come in meanwhile.
  RankingPtr keep(Ranking ranking);
  /// Records what a check found out about one candidate.
  RankingPtr amend(const RankingKey& key, const CandidateRecord& record);
  /// Our configs that have passed on any size of the layer, with the kernels that they had. Null if
  /// there are none.
  RankingPtr checked_configs(const RankingKey& key, const Request& request);
  /// Adds to those a record that has just passed.
  void add_checked(const RankingKey& key, const CandidateRecord& record);
  void forget();
  const ShippedRankings& shipped() const { return shipped_; }

  /// False if an algorithm has changed or is new since the race, and has no record in it.
  bool covers_all_algorithms(const Ranking& ranking) const;

 private:
  struct Layer {
    std::vector<RankingPtr> shapes;
    /// Whether they are all that the store had when it was read for this layer. Absent until then.
    std::optional<bool> has_all_stored;
  };

  bool asks_store(const RankingKey& key, const Request& request);
  RankingPtr nearest(const RankingKey& key, const Request& request,
                     std::span<const std::int64_t> sizes, double radius,
                     const StoreCache::Filter& serves);
  RankingPtr exact_locked(const RankingKey& key, bool may_ask_store,
                          const StoreCache::Filter& serves);
  RankingPtr keep_locked(Ranking ranking);
  void note_verdict(const RankingKey& key, const CandidateRecord& record);
  Layer& layer_of(const LayerKey& key);
  RankingPtr remember(Ranking ranking);
  /// Nothing if it names an algorithm that the device lacks.
  std::optional<std::string> version_of(const CandidateRecord& record) const;
  Ranking without_outdated(Ranking stored) const;

  DeviceContext context_;
  StoreCache& store_cache_;
  ShippedRankings shipped_;
  std::map<std::string, std::string, std::less<>> versions_;
  std::mutex mutex_;
  Lru<std::string, Layer> layers_;
};

}  // namespace faltung
