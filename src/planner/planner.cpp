#include "planner/planner.hpp"

#include "planner/checker.hpp"
#include "planner/race.hpp"
#include "planner/timing.hpp"

namespace faltung {

std::shared_ptr<const Ranking> Planner::rank(const Problem& problem) {
  if (auto ranking = remembered(problem)) return ranking;
  const std::scoped_lock measuring(measuring_);
  // Another thread may have ranked it while this one waited.
  if (auto ranking = remembered(problem)) return ranking;
  auto ranking = std::make_shared<const Ranking>(race(backend_, problem, collect_entries(problem)));
  const std::scoped_lock lock(rankings_mutex_);
  rankings_.emplace(problem, ranking);
  return ranking;
}

double Planner::benchmark(const Problem& problem, const Executable& plan) {
  const std::scoped_lock measuring(measuring_);
  return benchmark_time(backend_, problem, plan);
}

Verdict Planner::verify(const Problem& problem, const Executable& plan, std::uint64_t seed) {
  const std::scoped_lock measuring(measuring_);
  const Trial trial(backend_, problem, seed);
  const Memory workspace(backend_, plan.workspace_bytes());
  return Checker(trial, full_check, seed).check(plan, workspace.data());
}

std::shared_ptr<const Ranking> Planner::remembered(const Problem& problem) const {
  const std::shared_lock lock(rankings_mutex_);
  const auto found = rankings_.find(problem);
  return found == rankings_.end() ? nullptr : found->second;
}

std::vector<Entry> Planner::collect_entries(const Problem& problem) {
  std::vector<Entry> entries;
  for (const auto& algorithm : registry_) {
    Offer offer;
    try {
      offer = algorithm->offer(problem);
    } catch (const Error& error) {
      offer = refuse(error.what());
    }
    if (offer.configs.empty()) {
      entries.push_back({{std::string(algorithm->name()), "", {}, 0, offer.refusal}});
    }
    for (Config& config : offer.configs)
      entries.push_back(make_entry(*algorithm, std::move(config)));
  }
  return entries;
}

Entry Planner::make_entry(const Algorithm& algorithm, Config config) {
  Entry entry{
      {std::string(algorithm.name()), config.name, {}, 0, ""}, &algorithm, std::move(config)};
  try {
    for (const Problem& part : entry.config.parts) {
      const auto ranking = rank(part);
      const Candidate& pick = ranking->entries.front().candidate;
      entry.parts.push_back(ranking->winner);
      entry.candidate.config +=
          "(" + pick.algorithm + (pick.config.empty() ? "" : ":") + pick.config + ")";
    }
  } catch (const Error& error) {
    entry.candidate.reason = error.what();
  }
  return entry;
}

}  // namespace faltung
