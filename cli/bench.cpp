// Times each pick carefully, beside a yardstick: cuDNN's best on a GPU, the FMA peak on a CPU.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "files.hpp"
#include "jobs.hpp"
#include "page/page.hpp"
#include "page/roofs.hpp"
#include "report.hpp"

namespace faltung::cli {
namespace {

constexpr const char* columns = "{:>9}  {:>13}  {:>9}  {:>8}  {}";
// The race's quick timing may misorder close engines, so several get the careful one.
constexpr int cudnn_finalists = 3;

class Bench {
 public:
  Bench(Session& session, std::uint64_t seed)
      : session_(session), seed_(seed), peak_(on_cpu() ? measure_cpu_peak() : 0) {}

  std::string headings() const {
    return fmt::format(columns, "time", "throughput", on_cpu() ? "at peak" : "cuDNN",
                       on_cpu() ? "of peak" : "speed-up", "pick");
  }

  const std::vector<Measurement>& measurements() const { return measurements_; }

  JobResult measure(const Layer& job) {
    Measurement& one = measurements_.emplace_back(Measurement{job, {}});
    try {
      return fill_in(one);
    } catch (const Error& error) {
      one.pick = {.algorithm = {}, .config = {}, .seconds = {}, .reason = error.what()};
      throw;
    }
  }

  JobResult summarise() const {
    JobResult summary{on_cpu() ? fmt::format("Share of the f32 FMA peak of {}, geometric means:",
                                             format_throughput(peak_, 1))
                               : "Speed-up over the best cuDNN engine, geometric means:",
                      {{"geometric_means", Json::object()}}};
    if (on_cpu()) summary.fields["peak_flops"] = peak_;
    std::map<std::string, std::vector<double>> groups;
    for (const Measurement& one : measurements_) {
      if (one.yardstick_seconds <= 0) continue;
      const std::string family = one.job.family.empty() ? "all" : one.job.family;
      groups[fmt::format("{} {}", family, to_string(one.job.problem.pass()))].push_back(
          one.yardstick_seconds / one.seconds());
    }
    for (const auto& [group, ratios] : groups) {
      double logarithms = 0;
      for (const double ratio : ratios) logarithms += std::log(ratio);
      const double mean = std::exp(logarithms / static_cast<double>(ratios.size()));
      summary.text += fmt::format("\n  {:<28}{:>7}", group, format_lead(mean, session_.device));
      summary.fields["geometric_means"][group] = mean;
    }
    return summary;
  }

 private:
  bool on_cpu() const { return session_.device == Device::cpu(); }

  JobResult fill_in(Measurement& one) {
    const Problem& problem = one.job.problem;
    const Plan plan = session_.engine.plan(problem, session_.device);
    if (const Verdict verdict = plan.verify(seed_); !verdict.passed) {
      throw Error(fmt::format("{} is wrong: {}", to_string(plan.candidate()), verdict.reason));
    }
    one.pick = plan.candidate();
    one.pick.seconds = plan.benchmark();
    one.pick.estimated = false;
    Json fields = to_json(one.pick);
    fields["flops"] = problem.flops();

    double& yardstick = one.yardstick_seconds;
    if (on_cpu()) {
      yardstick = problem.flops() / cpu_peak_for(problem.dtype(), peak_);
      fields["share_of_peak"] = yardstick / one.seconds();
    } else if (const auto cudnn = best_cudnn(problem, one.pick)) {
      yardstick = cudnn->seconds.value_or(0);
      one.cudnn_pick = to_string(*cudnn);
      fields["cudnn"] = to_json(*cudnn);
      fields["speedup"] = yardstick / one.seconds();
    }
    return {
        fmt::format(columns, format_seconds(one.seconds()),
                    format_throughput(problem.flops(), one.seconds()),
                    yardstick > 0 ? format_seconds(yardstick) : "-",
                    yardstick > 0 ? format_lead(yardstick / one.seconds(), session_.device) : "-",
                    to_string(one.pick)),
        fields};
  }

  std::optional<Candidate> best_cudnn(const Problem& problem, const Candidate& pick) {
    std::optional<Candidate> best;
    if (!session_.engine.supports(problem, session_.device, "cudnn")) return best;
    Engine yardstick = session_.engine.with(
        {.mode = Select::exhaustive, .pins = {"cudnn", "cudnn", "cudnn"}, .strict = false});
    int finalists = 0;
    for (Candidate candidate : yardstick.find(problem, session_.device)) {
      if (!candidate.seconds || to_string(candidate).find("cudnn") == std::string::npos) continue;
      if (finalists == cudnn_finalists) break;
      try {
        candidate.seconds = to_string(candidate) == to_string(pick)
                                ? pick.seconds
                                : yardstick.plan(problem, session_.device, candidate).benchmark();
      } catch (const Error&) {
        // A wrong engine is no yardstick.
        continue;
      }
      ++finalists;
      if (!best || candidate.seconds < best->seconds) best = candidate;
    }
    return best;
  }

  Session& session_;
  std::uint64_t seed_;
  double peak_;
  std::vector<Measurement> measurements_;
};

}  // namespace

int bench(Session& session, const LayerArguments& arguments,
          const std::optional<std::string>& page) {
  const Jobs jobs = load_jobs(arguments, session.device);
  if (page) expect_writable(*page);
  Bench bench(session, arguments.seed);
  const int status =
      run_report(session, jobs,
                 {bench.headings(), [&](const Layer& job) { return bench.measure(job); },
                  [&](std::size_t) { return bench.summarise(); }});
  if (page) write_file(*page, {make_page(device_of(session), bench.measurements(), jobs.left_out)});
  return status;
}

}  // namespace faltung::cli
