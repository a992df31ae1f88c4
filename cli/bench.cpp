// Times each pick carefully, beside a yardstick: cuDNN's best on a GPU, the FMA peak on a CPU.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "jobs.hpp"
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

  JobResult measure(const Layer& job) {
    const Plan plan = session_.engine.plan(job.problem, session_.device);
    if (const Verdict verdict = plan.verify(seed_); !verdict.passed) {
      throw Error(fmt::format("{} is wrong: {}", to_string(plan.candidate()), verdict.reason));
    }
    Candidate pick = plan.candidate();
    const double seconds = plan.benchmark();
    pick.seconds = seconds;
    pick.estimated = false;
    Json fields = to_json(pick);
    fields["flops"] = job.problem.flops();

    double yardstick = 0;
    if (on_cpu()) {
      // A vector holds half as many doubles.
      yardstick = job.problem.flops() / peak_ * (job.problem.dtype() == DType::f64 ? 2 : 1);
      fields["share_of_peak"] = yardstick / seconds;
    } else if (const auto cudnn = best_cudnn(job.problem, pick)) {
      yardstick = cudnn->seconds.value_or(0);
      fields["cudnn"] = to_json(*cudnn);
      fields["speedup"] = yardstick / seconds;
    }
    if (yardstick > 0) {
      const std::string family = job.family.empty() ? "all" : job.family;
      ratios_[fmt::format("{} {}", family, to_string(job.problem.pass()))].push_back(yardstick /
                                                                                     seconds);
    }
    return {fmt::format(columns, format_seconds(seconds),
                        format_throughput(job.problem.flops(), seconds),
                        yardstick > 0 ? format_seconds(yardstick) : "-",
                        yardstick > 0 ? format_ratio(yardstick / seconds) : "-", to_string(pick)),
            fields};
  }

  JobResult summarise() const {
    JobResult summary{on_cpu() ? fmt::format("Share of the f32 FMA peak of {}, geometric means:",
                                             format_throughput(peak_, 1))
                               : "Speed-up over the best cuDNN engine, geometric means:",
                      {{"geometric_means", Json::object()}}};
    if (on_cpu()) summary.fields["peak_flops"] = peak_;
    for (const auto& [group, ratios] : ratios_) {
      double logarithms = 0;
      for (const double ratio : ratios) logarithms += std::log(ratio);
      const double mean = std::exp(logarithms / static_cast<double>(ratios.size()));
      summary.text += fmt::format("\n  {:<28}{:>7}", group, format_ratio(mean));
      summary.fields["geometric_means"][group] = mean;
    }
    return summary;
  }

 private:
  bool on_cpu() const { return session_.device == Device::cpu(); }

  std::string format_ratio(double ratio) const {
    return on_cpu() ? fmt::format("{:.0f}%", 100 * ratio) : fmt::format("{:.2f}x", ratio);
  }

  std::optional<Candidate> best_cudnn(const Problem& problem, const Candidate& pick) {
    std::optional<Candidate> best;
    if (!session_.engine.supports(problem, session_.device, "cudnn")) return best;
    Engine yardstick = session_.engine.with(
        {.mode = Select::exhaustive, .pins = {"cudnn", "cudnn", "cudnn"}, .strict = false});
    int finalists = 0;
    for (Candidate candidate : yardstick.find(problem, session_.device)) {
      if (!candidate.seconds || to_string(candidate).find("cudnn") == std::string::npos) continue;
      if (finalists++ == cudnn_finalists) break;
      candidate.seconds = to_string(candidate) == to_string(pick)
                              ? pick.seconds
                              : yardstick.plan(problem, session_.device, candidate).benchmark();
      if (!best || candidate.seconds < best->seconds) best = candidate;
    }
    return best;
  }

  Session& session_;
  std::uint64_t seed_;
  double peak_;
  std::map<std::string, std::vector<double>> ratios_;
};

}  // namespace

int bench(Session& session, const LayerArguments& arguments) {
  const std::vector<Layer> jobs = load_jobs(arguments, session.device);
  Bench bench(session, arguments.seed);
  return run_report(session, jobs,
                    {bench.headings(), [&](const Layer& job) { return bench.measure(job); },
                     [&](std::size_t) { return bench.summarise(); }});
}

}  // namespace faltung::cli
