#include "planner/roster.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "problem/text.hpp"
#include "runtime/backend.hpp"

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
    // Taken for a refusal, a passing shortage would be stored, or change a pick that must repeat.
    if (problem.options().math.deterministic) throw;
    return {refuse(error.what()), Outcome::over_budget};
  } catch (const Error& error) {
    return {refuse(error.what())};
  }
}

Runner runner_of(const Algorithm& algorithm, Config config) {
  const double likely_seconds = config.likely_seconds;
  return {{.algorithm = std::string(algorithm.name()),
           .config = config.name,
           .deterministic = config.deterministic,
           .half_accumulation = config.half_accumulation},
          &algorithm,
          std::move(config),
          likely_seconds};
}

Runner refusal_of(std::string_view algorithm, std::string reason, Outcome outcome) {
  return {{.algorithm = std::string(algorithm), .outcome = outcome, .reason = std::move(reason)}};
}

std::vector<Runner> runners_of(const Algorithm& algorithm, Answer answer) {
  std::vector<Runner> runners;
  runners.reserve(answer.offer.configs.size() + 1);
  for (Config& config : answer.offer.configs) {
    runners.push_back(runner_of(algorithm, std::move(config)));
    runners.back().place = runners.size();
  }
  if (runners.empty())
    runners.push_back(refusal_of(algorithm.name(), answer.offer.refusal, answer.outcome));
  return runners;
}

}  // namespace

void Runner::drop(Outcome outcome, std::string reason) {
  standing.outcome = outcome;
  standing.reason = std::move(reason);
  standing.seconds = 0;
  standing.checked_by = 0;
  standing.is_disturbed = false;
  plan = nullptr;
}

void Runner::make_plan(const Problem& problem, const std::vector<ExecutablePtr>& parts) {
  plan = algorithm->plan(problem, config, parts);
  standing.workspace_bytes = plan->workspace_bytes();
}

void Runner::hold_to(std::size_t workspace_limit) {
  if (!is_in() || standing.workspace_bytes <= workspace_limit) return;
  drop(Outcome::over_budget, fmt::format("it needs {} bytes of workspace, and the limit is {}",
                                         standing.workspace_bytes, workspace_limit));
}

void fail_all(const Problem& problem, const std::vector<Runner>& runners) {
  std::string message = "no algorithm could run " + to_string(problem);
  for (const Runner& runner : runners) {
    message += fmt::format("\n  {}: {}", name_of(runner.standing), runner.standing.reason);
  }
  throw Error(message);
}

std::vector<Runner> Roster::enter(const Problem& problem, const Pin& pin) const {
  std::vector<Runner> runners;
  if (pin.algorithm.empty()) {
    for (const auto& algorithm : registry_) {
      enter_offer(runners, problem, runners_of(*algorithm, ask(*algorithm, problem, {})), pin);
    }
  } else {
    enter_pinned(runners, problem, pin);
  }
  std::ranges::stable_sort(runners, {}, [](const Runner& runner) {
    return runner.is_in() ? runner.likely_seconds : std::numeric_limits<double>::infinity();
  });
  return runners;
}

Runner Roster::recall(const Problem& problem, const Standing& standing) const {
  const Algorithm* algorithm = find(standing.algorithm);
  if (algorithm == nullptr) return refusal_of(standing.algorithm, "it is unknown", Outcome::failed);
  return runners_of(*algorithm, ask(*algorithm, problem, standing.config)).front();
}

Support Roster::supports(const Problem& problem, const Pin& pin) const {
  const std::vector<Runner> runners = enter(problem, pin);
  if (runners.empty()) return {false, "the device has no algorithms"};
  return {runners.front().is_in(), runners.front().standing.reason};
}

const Algorithm* Roster::find(std::string_view name) const {
  const auto found = std::ranges::find(registry_, name, &Algorithm::name);
  return found == registry_.end() ? nullptr : found->get();
}

void Roster::enter_offer(std::vector<Runner>& runners, const Problem& problem,
                         std::vector<Runner> offered, const Pin& pin) const {
  for (Runner& runner : offered) {
    const std::string& name = runner.standing.algorithm;
    const std::vector<Problem>& parts = runner.config.parts;
    if (runner.is_in() && name == pin.algorithm && pin.parts.size() > parts.size()) {
      runner.drop(Outcome::failed, fmt::format("it has {} parts on {}, and the name has {}",
                                               parts.size(), to_string(problem), pin.parts.size()));
    }
    for (std::size_t index = 0; index < parts.size() && runner.is_in(); ++index) {
      const Runner best = enter(parts[index], Pin(pin.for_part(name, index))).at(0);
      runner.likely_seconds += best.likely_seconds;
      if (!best.is_in()) runner.drop(best.standing.outcome, best.standing.reason);
    }
    runners.push_back(std::move(runner));
  }
}

void Roster::enter_pinned(std::vector<Runner>& runners, const Problem& problem,
                          const Pin& pin) const {
  const Algorithm* pinned = find(pin.algorithm);
  if (pinned == nullptr) {
    std::vector<std::string_view> names;
    names.reserve(registry_.size());
    for (const auto& algorithm : registry_) names.push_back(algorithm->name());
    runners.push_back(refusal_of(pin.algorithm,
                                 fmt::format("the device has only {}", fmt::join(names, ", ")),
                                 Outcome::failed));
    return;
  }
  enter_offer(runners, problem, runners_of(*pinned, ask(*pinned, problem, pin.config)), pin);
  if (std::ranges::any_of(runners, &Runner::is_in) && !pinned->gains_from_rewrites(problem)) return;
  // A rewrite may turn the problem into one that the algorithm takes.
  for (const auto& other : registry_) {
    if (other.get() == pinned) continue;
    std::vector<Runner> offered = runners_of(*other, ask(*other, problem, {}));
    std::erase_if(offered, [](const Runner& runner) { return runner.config.parts.empty(); });
    enter_offer(runners, problem, std::move(offered), pin);
  }
}

}  // namespace faltung
