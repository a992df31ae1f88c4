// Chooses among the algorithms of one device. It names no algorithm and no device.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "faltung/engine.hpp"
#include "planner/request.hpp"
#include "planner/select/candidate_source.hpp"
#include "planner/select/rankings.hpp"
#include "planner/select/transient_sizes.hpp"

namespace faltung {

class Search;

Candidate candidate_of(const CandidateRecord& record, bool is_estimated);
/// For a pick that has one.
Candidate rival_of(const Pick& pick);

/// Safe to share between threads. They compile side by side, and take turns to time and check.
class Planner {
 public:
  Planner(const DeviceContext& context, Registry registry, StoreCache& store_cache,
          std::size_t most_layers)
      : context_(context),
        rankings_(context, registry, store_cache, most_layers),
        source_(std::move(registry)) {}

  /// Throws Error when no candidate gives right results, or a strict pin cannot be kept.
  Pick choose(const Problem& given, const Request& request);
  /// The best plan that is ready, for a request without a pin. It times nothing. It checks or
  /// compiles only where nothing else could run.
  Pick choose_at_once(const Problem& given, Request request);
  /// See TransientSizes::prepare.
  void prepare_for_sizes(std::vector<Problem> problems, const Request& request);
  /// Returns the pick too, which is the first of the candidates.
  std::pair<Pick, std::vector<Candidate>> list(const Problem& given, const Request& request);
  /// One of the candidates that list() gives a time. Throws InvalidArgument for any other.
  Pick plan_candidate(const Problem& given, const Request& request, const Candidate& candidate);
  /// What choosing for each of them, in this order, is likely to compile.
  void compile(std::span<const std::pair<Problem, Request>> tasks);
  Support supports(const Problem& problem, std::string_view name) const;
  /// The workspace budget, as it was within the last second.
  std::size_t recent_budget();
  void forget() { rankings_.forget(); }

  double benchmark(const Problem& problem, const Executable& plan) const;
  Verdict verify(const Problem& problem, const Executable& plan, std::uint64_t seed) const;

 private:
  template <class Step>
  auto keeping_pin_if_possible(const Problem& problem, Request& request, const Step& step);
  Problem as_allowed(const Problem& problem) const;
  void hold_to_budget(const Problem& problem, Request& request) const;
  std::optional<Pick> recall(Search& search, const Problem& problem, const Request& request);
  std::optional<Pick> guess_without_compiling(const Problem& problem, Request request);
  bool needs_transform(const Problem& problem) const;
  Pick announce(const Problem& problem, Pick pick);

  DeviceContext context_;
  Rankings rankings_;
  CandidateSource source_;
  TransientSizes transient_sizes_{context_, source_, rankings_};
  std::atomic<std::size_t> budget_ = 0;
  std::atomic<double> budget_expiry_ = -infinity;
};

}  // namespace faltung
