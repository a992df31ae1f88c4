#include "planner/select/rankings.hpp"

#include <algorithm>
#include <cmath>

#include "planner/select/layer.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

constexpr std::size_t most_shapes_per_layer = 32;
// Each costs a new size some microseconds.
constexpr std::size_t most_checked_configs = 12;

RankingKey key_of_checked(const RankingKey& key) {
  return {{key.layer.device, key.layer.layer, "checked"}, key.layer.layer, {0}};
}

bool is_same_config(const CandidateRecord& first, const CandidateRecord& second) {
  return first.algorithm == second.algorithm && first.config == second.config;
}

}  // namespace

void sort_candidates(std::vector<CandidateRecord>& candidates) {
  std::ranges::stable_sort(candidates, {}, [](const CandidateRecord& record) {
    return record.outcome == Outcome::timed ? record.seconds : infinity;
  });
}

bool is_in_doubt(const std::vector<CandidateRecord>& candidates) {
  return std::ranges::any_of(candidates, [](const CandidateRecord& record) {
    return record.outcome == Outcome::timed && record.is_disturbed;
  });
}

const CandidateRecord* find_candidate(const RankingPtr& ranking, const CandidateRecord& candidate) {
  if (!ranking) return nullptr;
  const auto found = std::ranges::find_if(ranking->candidates, [&](const CandidateRecord& known) {
    return is_same_config(known, candidate);
  });
  return found == ranking->candidates.end() ? nullptr : &*found;
}

Rankings::Rankings(const DeviceContext& context, const Registry& registry, StoreCache& store_cache,
                   std::size_t most_layers)
    : context_(context),
      store_cache_(store_cache),
      shipped_(context.backend.shipped_rankings()),
      layers_(most_layers) {
  for (const auto& algorithm : registry) versions_.emplace(algorithm->name(), algorithm->version());
}

RankingKey Rankings::key_of(const Problem& problem, const Request& request) const {
  const std::string pin = request.prepares_filter ? "prepared(" + request.pin + ")" : request.pin;
  return {{context_.backend.fingerprint(), layer_text(problem), pin},
          to_string(problem),
          sizes_of(problem)};
}

// A call cannot afford files for each new size, so it has a layer's read once. What other processes
// store later is found when a race is due.
bool Rankings::asks_store(const RankingKey& key, const Request& request) {
  if (!request.is_deferred || request.may_run) return true;
  Layer& layer = layer_of(key.layer);
  if (layer.has_all_stored) return !*layer.has_all_stored;
  layer.has_all_stored = true;
  const auto distance = [&](std::span<const std::int64_t> sizes) {
    return distance_between(key.sizes, sizes);
  };
  store_cache_.find_nearest(key.layer, distance, [&](const Ranking& stored) {
    const auto is_same = [&](const RankingPtr& known) { return known->key == stored.key; };
    if (std::ranges::any_of(layer.shapes, is_same)) return false;
    const bool is_full = layer.shapes.size() == most_shapes_per_layer;
    layer.has_all_stored = !is_full;
    if (is_full) return true;
    context_.telemetry.add(&Statistics::store_hits);
    remember(without_outdated(stored));
    return false;
  });
  return !layer.has_all_stored.value_or(false);
}

RankingPtr Rankings::exact(const RankingKey& key, const Request& request,
                           const StoreCache::Filter& serves) {
  const std::scoped_lock lock(mutex_);
  return exact_locked(key, asks_store(key, request), serves);
}

RankingPtr Rankings::exact_locked(const RankingKey& key, bool may_ask_store,
                                  const StoreCache::Filter& serves) {
  RankingPtr known;
  for (const RankingPtr& ranking : layer_of(key.layer).shapes) {
    if (ranking->key == key) known = ranking;
  }
  if (!may_ask_store || (known && serves(*known))) return known;
  std::optional<Ranking> stored = store_cache_.find(key);
  if (stored) stored = without_outdated(std::move(*stored));
  if (!stored || (known && !serves(*stored))) return known;
  context_.telemetry.add(&Statistics::store_hits);
  return remember(std::move(*stored));
}

RankingPtr Rankings::near(const RankingKey& key, const Problem& problem, const Request& request,
                          const StoreCache::Filter& serves) {
  if (request.retune == Retune::never) return nearest(key, request, key.sizes, infinity, serves);
  const std::optional<WorkSize> largest = context_.backend.largest_deferred_race();
  if (!request.is_deferred || !largest) return nearest(key, request, key.sizes, 1, serves);
  const double radius = request.retune == Retune::always ? 0 : 1;
  if (RankingPtr found = nearest(key, request, key.sizes, radius, serves)) return found;
  const std::vector<std::int64_t> sizes = sizes_of(reduced(problem, *largest));
  return sizes == key.sizes ? nullptr : nearest(key, request, sizes, radius, serves);
}

RankingPtr Rankings::nearest(const RankingKey& key, const Request& request,
                             std::span<const std::int64_t> sizes, double radius,
                             const StoreCache::Filter& serves) {
  const std::scoped_lock lock(mutex_);
  const bool may_ask_store = asks_store(key, request);
  const auto qualifies = [&](const Ranking& ranking) {
    return ranking.key != key && serves(ranking);
  };
  RankingPtr best;
  double least = infinity;
  const auto if_nearer = [&](std::span<const std::int64_t> others) {
    const double distance = distance_between(sizes, others);
    return distance <= radius && distance < least ? distance : infinity;
  };
  for (const RankingPtr& ranking : layer_of(key.layer).shapes) {
    const double distance = if_nearer(ranking->key.sizes);
    if (!std::isfinite(distance) || !qualifies(*ranking)) continue;
    best = ranking;
    least = distance;
  }
  if (!may_ask_store) return best;
  std::optional<Ranking> stored = store_cache_.find_nearest(
      key.layer, if_nearer, [&](const Ranking& one) { return qualifies(without_outdated(one)); });
  if (!stored) return best;
  context_.telemetry.add(&Statistics::store_hits);
  return remember(without_outdated(std::move(*stored)));
}

RankingPtr Rankings::keep(Ranking ranking) {
  const std::scoped_lock lock(mutex_);
  if (ranking.effort == Select::heuristic) {
    const auto is_finished = [](const Ranking& one) { return one.effort > Select::heuristic; };
    if (RankingPtr known = exact_locked(ranking.key, true, is_finished);
        known && is_finished(*known))
      return known;
  }
  return keep_locked(std::move(ranking));
}

RankingPtr Rankings::keep_locked(Ranking ranking) {
  for (CandidateRecord& record : ranking.candidates) {
    record.version = version_of(record).value_or("");
    note_verdict(ranking.key, record);
  }
  store_cache_.keep(ranking);
  return remember(std::move(ranking));
}

RankingPtr Rankings::amend(const RankingKey& key, const CandidateRecord& record) {
  const std::scoped_lock lock(mutex_);
  const RankingPtr known = exact_locked(key, true, [](const Ranking&) { return true; });
  Ranking amended = known ? *known : Ranking{key};
  const auto old = std::ranges::find_if(amended.candidates, [&](const CandidateRecord& other) {
    return is_same_config(other, record);
  });
  (old == amended.candidates.end() ? amended.candidates.emplace_back() : *old) = record;
  sort_candidates(amended.candidates);
  return keep_locked(std::move(amended));
}

RankingPtr Rankings::checked_configs(const RankingKey& key, const Request& request) {
  return exact(key_of_checked(key), request, [](const Ranking&) { return true; });
}

void Rankings::add_checked(const RankingKey& key, const CandidateRecord& record) {
  const std::scoped_lock lock(mutex_);
  note_verdict(key, record);
}

// A config that has failed on one size is trusted on none.
void Rankings::note_verdict(const RankingKey& key, const CandidateRecord& record) {
  const bool is_barred = record.outcome == Outcome::barred;
  if (record.checked_kernels.empty() || !(is_barred || is_checked(record))) return;
  const RankingKey own_key = key_of_checked(key);
  const RankingPtr known = exact_locked(own_key, true, [](const Ranking&) { return true; });
  Ranking all = known ? *known : Ranking{own_key};
  std::erase_if(all.candidates, [](const CandidateRecord& one) {
    return one.outcome != Outcome::barred && !is_checked(one);
  });
  auto entry = std::ranges::find_if(all.candidates, std::bind_front(is_same_config, record));
  if (entry == all.candidates.end()) {
    if (all.candidates.size() >= most_checked_configs) all.candidates.pop_back();
    entry = all.candidates.insert(all.candidates.begin(), {record.algorithm, record.config});
  }
  const std::string& kernels = record.checked_kernels.front();
  if (entry->outcome == Outcome::barred ||
      (!is_barred && std::ranges::count(entry->checked_kernels, kernels) > 0)) {
    return;
  }
  entry->outcome = is_barred ? Outcome::barred : Outcome::untimed;
  entry->checked_by = record.checked_by;
  entry->checked_kernels.push_back(kernels);
  entry->version = version_of(record).value_or("");
  store_cache_.keep(all);
  remember(std::move(all));
}

void Rankings::forget() {
  const std::scoped_lock lock(mutex_);
  layers_.clear();
}

bool Rankings::covers_all_algorithms(const Ranking& ranking) const {
  return std::ranges::all_of(versions_, [&](const auto& one) {
    return std::ranges::count(ranking.candidates, one.first, &CandidateRecord::algorithm) > 0;
  });
}

std::optional<std::string> Rankings::version_of(const CandidateRecord& record) const {
  // Its version is in the key.
  if (record.algorithm == host_algorithm) return "";
  const std::string name = record.algorithm + record.parts;
  std::string version;
  for (const std::string_view piece : split(name, '(')) {
    const auto found = versions_.find(piece.substr(0, piece.find_first_of(":)")));
    if (found == versions_.end()) return std::nullopt;
    version += found->second;
  }
  return version;
}

// An outdated time still orders the candidates until they are timed again. All else is forgotten.
Ranking Rankings::without_outdated(Ranking stored) const {
  std::erase_if(stored.candidates, [&](const CandidateRecord& record) {
    return record.outcome != Outcome::timed && record.version != version_of(record);
  });
  for (CandidateRecord& record : stored.candidates) {
    if (record.version == version_of(record)) continue;
    record.checked_by = 0;
    record.checked_kernels.clear();
    record.is_disturbed = true;
  }
  return stored;
}

Rankings::Layer& Rankings::layer_of(const LayerKey& key) {
  return layers_[key.device + '\n' + key.layer + '\n' + key.pin];
}

RankingPtr Rankings::remember(Ranking ranking) {
  Layer& layer = layer_of(ranking.key.layer);
  std::vector<RankingPtr>& shapes = layer.shapes;
  std::erase_if(shapes, [&](const RankingPtr& known) { return known->key == ranking.key; });
  if (shapes.size() == most_shapes_per_layer) {
    shapes.erase(shapes.begin());
    layer.has_all_stored = false;
  }
  return shapes.emplace_back(std::make_shared<const Ranking>(std::move(ranking)));
}

}  // namespace faltung
