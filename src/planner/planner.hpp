// Races the algorithms of one device on a problem and remembers the ranking. It names no algorithm
// and no device.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <vector>

#include "algorithm/algorithm.hpp"
#include "faltung/engine.hpp"
#include "runtime/backend.hpp"

namespace faltung {

struct Entry {
  Candidate candidate;
  const Algorithm* algorithm = nullptr;
  Config config = {};
  /// The winners of config.parts.
  std::vector<ExecutablePtr> parts = {};
};

struct Ranking {
  /// The winner, the other timed entries by time, then those out of the race.
  std::vector<Entry> entries;
  ExecutablePtr winner;
};

/// Safe to share between threads. It measures one thing at a time, so that timings stay clean.
class Planner {
 public:
  Planner(Backend& backend, Registry registry)
      : backend_(backend), registry_(std::move(registry)) {}

  /// Throws Error when no candidate gives right results.
  std::shared_ptr<const Ranking> rank(const Problem& problem);

  double benchmark(const Problem& problem, const Executable& plan);
  Verdict verify(const Problem& problem, const Executable& plan, std::uint64_t seed);

 private:
  std::shared_ptr<const Ranking> remembered(const Problem& problem) const;
  std::vector<Entry> collect_entries(const Problem& problem);
  Entry make_entry(const Algorithm& algorithm, Config config);

  Backend& backend_;
  Registry registry_;
  /// Recursive, because ranking a problem ranks the parts of its rewrites.
  std::recursive_mutex measuring_;
  mutable std::shared_mutex rankings_mutex_;
  std::unordered_map<Problem, std::shared_ptr<const Ranking>> rankings_;
};

}  // namespace faltung
