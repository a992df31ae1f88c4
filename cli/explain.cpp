#include <fmt/format.h>

#include <algorithm>

#include "jobs.hpp"
#include "report.hpp"
#include "terminal.hpp"

namespace faltung::cli {

int explain(Session& session, const LayerArguments& arguments) {
  const auto work = [&](const Layer& job) -> JobResult {
    const std::vector<Candidate> candidates = session.engine.find(job.problem, session.device);
    std::size_t width = 0;
    for (const Candidate& candidate : candidates)
      width = std::clamp(to_string(candidate).size(), width, output_columns() / 2);
    std::vector<std::string> lines;
    Json list = Json::array();
    for (const Candidate& candidate : candidates) {
      const std::string outcome =
          candidate.seconds ? fmt::format("{:>9}  {:>10} workspace{}", format_time(candidate),
                                          format_bytes(candidate.workspace_bytes),
                                          candidate.deterministic ? "" : ", not deterministic")
                            : candidate.reason;
      lines.push_back(fmt::format("{} {:<{}}  {}", lines.empty() ? '*' : ' ', to_string(candidate),
                                  width, outcome));
      list.push_back(to_json(candidate));
    }
    return {fmt::format("{}", fmt::join(lines, "\n")), {{"candidates", list}}};
  };
  return run_report(session, load_jobs(arguments, session.device), {"", work});
}

}  // namespace faltung::cli
