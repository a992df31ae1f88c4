#include "planner/rankings.hpp"

#include <algorithm>
#include <cmath>

#include "planner/layer.hpp"

namespace faltung {
namespace {

constexpr std::size_t most_shapes_per_layer = 32;

bool is_same_config(const Standing& first, const Standing& second) {
  return first.algorithm == second.algorithm && first.config == second.config;
}

}  // namespace

void sort_standings(std::vector<Standing>& standings) {
  std::ranges::stable_sort(standings, {}, [](const Standing& standing) {
    return standing.outcome == Outcome::timed ? standing.seconds : infinity;
  });
}

bool is_in_doubt(const std::vector<Standing>& standings) {
  return std::ranges::any_of(standings, [](const Standing& standing) {
    return standing.outcome == Outcome::timed && standing.is_disturbed;
  });
}

const Standing* find_standing(const RankingPtr& ranking, const Standing& candidate) {
  if (!ranking) return nullptr;
  const auto found = std::ranges::find_if(
      ranking->standings, [&](const Standing& known) { return is_same_config(known, candidate); });
  return found == ranking->standings.end() ? nullptr : &*found;
}

RankingKey Rankings::key_of(const Problem& problem, const Request& request) const {
  const std::string pin = request.prepares_filter ? "prepared(" + request.pin + ")" : request.pin;
  return {{site_.backend.fingerprint(), layer_text(problem), pin},
          to_string(problem),
          sizes_of(problem)};
}

RankingPtr Rankings::exact(const RankingKey& key, const Archive::Filter& serves) {
  RankingPtr known;
  for (const RankingPtr& ranking : shapes_of(key.layer)) {
    if (ranking->key == key) known = ranking;
  }
  if (known && serves(*known)) return known;
  std::optional<Ranking> stored = archive_.find(key);
  if (!stored || (known && !serves(*stored))) return known;
  site_.telemetry.add(&Statistics::store_hits);
  return remember(std::move(*stored));
}

RankingPtr Rankings::nearest(const RankingKey& key, double radius, const Archive::Filter& serves) {
  const auto qualifies = [&](const Ranking& ranking) {
    return ranking.key != key && serves(ranking);
  };
  RankingPtr best;
  double least = infinity;
  const auto if_nearer = [&](std::span<const std::int64_t> sizes) {
    const double distance = distance_between(key.sizes, sizes);
    return distance <= radius && distance < least ? distance : infinity;
  };
  for (const RankingPtr& ranking : shapes_of(key.layer)) {
    const double distance = if_nearer(ranking->key.sizes);
    if (!std::isfinite(distance) || !qualifies(*ranking)) continue;
    best = ranking;
    least = distance;
  }
  std::optional<Ranking> stored = archive_.find_nearest(key.layer, if_nearer, qualifies);
  if (!stored) return best;
  site_.telemetry.add(&Statistics::store_hits);
  return remember(std::move(*stored));
}

RankingPtr Rankings::keep(Ranking ranking) {
  archive_.keep(ranking);
  return remember(std::move(ranking));
}

RankingPtr Rankings::amend(const RankingKey& key, const Standing& standing) {
  const RankingPtr known = exact(key, [](const Ranking&) { return true; });
  Ranking amended = known ? *known : Ranking{key};
  const auto old = std::ranges::find_if(
      amended.standings, [&](const Standing& other) { return is_same_config(other, standing); });
  (old == amended.standings.end() ? amended.standings.emplace_back() : *old) = standing;
  sort_standings(amended.standings);
  return keep(std::move(amended));
}

std::vector<RankingPtr>& Rankings::shapes_of(const LayerKey& key) {
  return layers_[key.device + '\n' + key.layer + '\n' + key.pin];
}

RankingPtr Rankings::remember(Ranking ranking) {
  std::vector<RankingPtr>& shapes = shapes_of(ranking.key.layer);
  std::erase_if(shapes, [&](const RankingPtr& known) { return known->key == ranking.key; });
  if (shapes.size() == most_shapes_per_layer) shapes.erase(shapes.begin());
  return shapes.emplace_back(std::make_shared<const Ranking>(std::move(ranking)));
}

}  // namespace faltung
