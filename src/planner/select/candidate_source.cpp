#include "planner/select/candidate_source.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "problem/text.hpp"
#include "runtime/backend.hpp"
#include "runtime/digest.hpp"

namespace faltung {
namespace {

struct Answer {
  Offer offer;
  /// For an offer without configs.
  Outcome outcome = Outcome::failed;
};

Answer ask(const Algorithm& algorithm, const Problem& problem,
           const std::optional<std::string>& config_name) {
  try {
    if (config_name) {
      if (auto config = algorithm.find_config(problem, *config_name))
        return {{{std::move(*config)}}};
    }
    Offer offer = algorithm.offer(problem);
    if (!config_name || offer.configs.empty()) return {std::move(offer)};
    return {refuse(fmt::format("it has no config {} for this problem", quote(*config_name)))};
  } catch (const OutOfMemory& error) {
    // Taken for a refusal, a brief shortage would be stored, or change a pick that must repeat.
    if (problem.options().math.deterministic) throw;
    return {refuse(error.what()), Outcome::over_budget};
  } catch (const Error& error) {
    return {refuse(error.what())};
  }
}

CandidateState state_of(const Algorithm& algorithm, Config config) {
  const double likely_seconds = config.likely_seconds;
  return {{.algorithm = std::string(algorithm.name()),
           .config = config.name,
           .deterministic = config.deterministic,
           .half_accumulation = config.half_accumulation},
          &algorithm,
          std::move(config),
          likely_seconds};
}

CandidateState refusal_of(std::string_view algorithm, std::string reason, Outcome outcome) {
  return {{.algorithm = std::string(algorithm), .outcome = outcome, .reason = std::move(reason)}};
}

std::vector<CandidateState> candidates_of(const Algorithm& algorithm, Answer answer) {
  std::vector<CandidateState> candidates;
  candidates.reserve(answer.offer.configs.size() + 1);
  for (Config& config : answer.offer.configs) {
    candidates.push_back(state_of(algorithm, std::move(config)));
    candidates.back().place = candidates.size();
  }
  if (candidates.empty())
    candidates.push_back(refusal_of(algorithm.name(), answer.offer.refusal, answer.outcome));
  return candidates;
}

}  // namespace

void CandidateState::drop(Outcome outcome, std::string reason) {
  record.outcome = outcome;
  record.reason = std::move(reason);
  record.seconds = 0;
  record.checked_by = 0;
  record.checked_kernels.clear();
  record.is_disturbed = false;
  plan = nullptr;
}

void CandidateState::make_plan(const Problem& problem, const std::vector<ExecutablePtr>& parts) {
  plan = algorithm->plan(problem, config, parts);
  record.workspace_bytes = plan->workspace_bytes();
}

std::string CandidateState::kernels_for(const Problem& problem) const {
  std::string kernels;
  for (const Compilation& one : algorithm->compilations(problem, config)) kernels += one.kernel;
  return hex_digest_of(kernels);
}

void CandidateState::hold_to(std::size_t workspace_limit) {
  if (!is_in() || record.workspace_bytes <= workspace_limit) return;
  drop(Outcome::over_budget, fmt::format("it needs {} bytes of workspace, and the limit is {}",
                                         record.workspace_bytes, workspace_limit));
}

void fail_all(const Problem& problem, const std::vector<CandidateState>& candidates) {
  std::string message = "no algorithm could run " + to_string(problem);
  for (const CandidateState& candidate : candidates) {
    message += fmt::format("\n  {}: {}", name_of(candidate.record), candidate.record.reason);
  }
  throw Error(message);
}

std::vector<CandidateState> CandidateSource::enter(const Problem& problem, const Pin& pin,
                                                   bool asks_vendors) const {
  std::vector<CandidateState> candidates;
  if (pin.algorithm.empty()) {
    for (const auto& algorithm : registry_) {
      if (algorithm->is_vendors() && !asks_vendors) continue;
      enter_offer(candidates, problem, candidates_of(*algorithm, ask(*algorithm, problem, {})), pin,
                  asks_vendors);
    }
  } else {
    enter_pinned(candidates, problem, pin);
  }
  std::ranges::stable_sort(candidates, {}, [](const CandidateState& candidate) {
    return candidate.is_in() ? candidate.likely_seconds : std::numeric_limits<double>::infinity();
  });
  return candidates;
}

CandidateState CandidateSource::recall(const Problem& problem,
                                       const CandidateRecord& record) const {
  const Algorithm* algorithm = find(record.algorithm);
  if (algorithm == nullptr) return refusal_of(record.algorithm, "it is unknown", Outcome::failed);
  return candidates_of(*algorithm, ask(*algorithm, problem, record.config)).front();
}

Support CandidateSource::supports(const Problem& problem, const Pin& pin) const {
  const std::vector<CandidateState> candidates = enter(problem, pin);
  if (candidates.empty()) return {false, "the device has no algorithms"};
  return {candidates.front().is_in(), candidates.front().record.reason};
}

const Algorithm* CandidateSource::find(std::string_view name) const {
  const auto found = std::ranges::find(registry_, name, &Algorithm::name);
  return found == registry_.end() ? nullptr : found->get();
}

void CandidateSource::enter_offer(std::vector<CandidateState>& candidates, const Problem& problem,
                                  std::vector<CandidateState> offered, const Pin& pin,
                                  bool asks_vendors) const {
  for (CandidateState& candidate : offered) {
    const std::string& name = candidate.record.algorithm;
    const std::vector<Problem>& parts = candidate.config.parts;
    if (candidate.is_in() && name == pin.algorithm && pin.parts.size() > parts.size()) {
      candidate.drop(Outcome::failed,
                     fmt::format("it has {} parts on {}, and the name has {}", parts.size(),
                                 to_string(problem), pin.parts.size()));
    }
    for (std::size_t index = 0; index < parts.size() && candidate.is_in(); ++index) {
      const CandidateState best =
          enter(parts[index], Pin(pin.for_part(name, index)), asks_vendors).at(0);
      candidate.likely_seconds += candidate.config.part_runs * best.likely_seconds;
      if (!best.is_in()) candidate.drop(best.record.outcome, best.record.reason);
    }
    candidates.push_back(std::move(candidate));
  }
}

void CandidateSource::enter_pinned(std::vector<CandidateState>& candidates, const Problem& problem,
                                   const Pin& pin) const {
  const Algorithm* pinned = find(pin.algorithm);
  if (pinned == nullptr) {
    std::vector<std::string_view> names;
    names.reserve(registry_.size());
    for (const auto& algorithm : registry_) names.push_back(algorithm->name());
    candidates.push_back(refusal_of(pin.algorithm,
                                    fmt::format("the device has only {}", fmt::join(names, ", ")),
                                    Outcome::failed));
    return;
  }
  enter_offer(candidates, problem, candidates_of(*pinned, ask(*pinned, problem, pin.config)), pin);
  if (std::ranges::any_of(candidates, &CandidateState::is_in) &&
      !pinned->gains_from_rewrites(problem))
    return;
  // A rewrite may turn the problem into one that the algorithm takes.
  for (const auto& other : registry_) {
    if (other.get() == pinned) continue;
    std::vector<CandidateState> offered = candidates_of(*other, ask(*other, problem, {}));
    std::erase_if(offered,
                  [](const CandidateState& candidate) { return candidate.config.parts.empty(); });
    enter_offer(candidates, problem, std::move(offered), pin);
  }
}

}  // namespace faltung
