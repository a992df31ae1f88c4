// Chooses among the algorithms of one device. It names no algorithm and no device.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "faltung/engine.hpp"
#include "planner/rankings.hpp"
#include "planner/request.hpp"
#include "planner/roster.hpp"

namespace faltung {

Candidate candidate_of(const Standing& standing, bool is_estimated);

/// One thread at a time, which also keeps the timings clean.
class Planner {
 public:
  Planner(const Site& site, Registry registry, Archive& archive, std::size_t most_layers)
      : site_(site), roster_(std::move(registry)), rankings_(site, archive, most_layers) {}

  /// Throws Error when no candidate gives right results, or a strict pin cannot be kept.
  Pick choose(const Problem& given, const Request& request);
  /// Returns the pick too, which is the first of the candidates.
  std::pair<Pick, std::vector<Candidate>> list(const Problem& given, const Request& request);
  /// One of the candidates that list() gives a time. Throws InvalidArgument for any other.
  Pick plan_candidate(const Problem& given, const Request& request, const Candidate& candidate);
  /// What choosing for each of them, in this order, is likely to compile.
  void compile(std::span<const std::pair<Problem, Request>> tasks);
  Support supports(const Problem& problem, std::string_view name) const;
  void forget() { rankings_.forget(); }

  double benchmark(const Problem& problem, const Executable& plan) const;
  Verdict verify(const Problem& problem, const Executable& plan, std::uint64_t seed) const;

 private:
  template <class Step>
  auto keeping_pin_if_possible(const Problem& problem, Request& request, const Step& step);
  Problem as_allowed(const Problem& problem) const;
  void hold_to_budget(const Problem& problem, Request& request) const;
  Pick announce(const Problem& problem, Pick pick);

  Site site_;
  Roster roster_;
  Rankings rankings_;
};

}  // namespace faltung
