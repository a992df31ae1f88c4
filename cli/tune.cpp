#include <fmt/core.h>

#include "jobs.hpp"
#include "report.hpp"

namespace faltung::cli {

int tune(Session& session, const LayerArguments& arguments) {
  constexpr const char* columns = "{:>9}  {:>13}  {:>10}  {}";
  const auto work = [&](const Layer& job) -> JobResult {
    const Candidate pick = session.engine.plan(job.problem, session.device).candidate();
    const double seconds = pick.seconds.value_or(0);
    Json fields = to_json(pick);
    fields["flops"] = job.problem.flops();
    return {fmt::format(columns, format_time(pick), format_throughput(job.problem.flops(), seconds),
                        format_bytes(pick.workspace_bytes), to_string(pick)),
            fields};
  };
  return run_report(session, load_jobs(arguments, session.device),
                    {fmt::format(columns, "time", "throughput", "workspace", "pick"), work});
}

}  // namespace faltung::cli
