#include <fmt/core.h>

#include "jobs.hpp"
#include "report.hpp"

namespace faltung::cli {
namespace {

// A candidate gets no plan if it fails the engine's own check, which also bars it.
Verdict verdict_on(Session& session, const Problem& problem, const Candidate& candidate,
                   std::uint64_t seed) {
  std::optional<Plan> plan;
  try {
    plan = session.engine.plan(problem, session.device, candidate);
  } catch (const Error& error) {
    const std::string_view message = error.what();
    return {.reason = std::string(message.substr(message.rfind('\n') + 1))};
  }
  return plan->verify(seed);
}

}  // namespace

int verify(Session& session, const LayerArguments& arguments, bool all_candidates) {
  constexpr const char* columns = "{:<6}  {:>7}  {:>7}  {:>8}  {}";
  const auto work = [&](const Layer& job) {
    JobResult result{"", {{"checks", Json::array()}}};
    double worst = -1;
    for (const Candidate& candidate : session.engine.find(job.problem, session.device)) {
      if (!candidate.seconds || (worst >= 0 && !all_candidates)) break;
      const Verdict verdict = verdict_on(session, job.problem, candidate, arguments.seed);
      result.fields["checks"].push_back({{"algorithm", candidate.algorithm},
                                         {"config", candidate.config},
                                         {"passed", verdict.passed},
                                         {"error", verdict.error},
                                         {"bound", verdict.bound},
                                         {"compared_elements", verdict.compared_elements},
                                         {"reason", verdict.reason}});
      // The table has room for one check: the first that fails, or else the closest to failing.
      if (!result.failed && (!verdict.passed || verdict.error > worst)) {
        result.text = fmt::format(
            columns, verdict.passed ? "ok" : "FAILED", fmt::format("{:.1e}", verdict.error),
            fmt::format("{:.0e}", verdict.bound), verdict.compared_elements,
            to_string(candidate) + (verdict.passed ? "" : ": " + verdict.reason));
        result.failed = !verdict.passed;
      }
      worst = std::max({worst, 0.0, verdict.error});
    }
    result.fields["passed"] = !result.failed;
    return result;
  };
  const Jobs jobs = load_jobs(arguments, session.device);
  const auto summary = [&](std::size_t failures) -> JobResult {
    return {
        fmt::format("{} of {} problems passed", jobs.layers.size() - failures, jobs.layers.size()),
        {{"passed", failures == 0}}};
  };
  return run_report(
      session, jobs,
      {fmt::format(columns, "result", "error", "bound", "compared", "candidate"), work, summary});
}

}  // namespace faltung::cli
