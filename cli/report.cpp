#include "report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <span>

#include "progress.hpp"
#include "terminal.hpp"

namespace faltung::cli {
namespace {

// Enough to keep the cores busy, and few enough for results to keep coming.
constexpr std::size_t jobs_per_compilation = 12;

void compile_ahead(Session& session, std::span<const Layer> jobs) {
  if (session.device == Device::cpu()) return;
  std::vector<Problem> problems;
  for (const Layer& job : jobs.first(std::min(jobs.size(), jobs_per_compilation)))
    problems.push_back(job.problem);
  try {
    session.engine.compile(problems, session.device);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its own job will report it.
  }
}

// 0 if the terminal is too narrow for labels beside the figures.
std::size_t label_width(const std::vector<Layer>& jobs, const Report& report) {
  constexpr std::size_t usual_pick = 20;
  std::size_t width = 0;
  for (const Layer& job : jobs) width = std::max(width, label_of(job).size());
  return width + report.headings.size() + usual_pick <= output_columns() ? width : 0;
}

void print_row(std::string_view label, std::size_t width, std::string_view text) {
  print_lines(fmt::format("{:<{}}{}{}", label, width, width == 0 ? "\n" : "  ", text));
}

Json json_of(const std::vector<Omission>& left_out) {
  Json list = Json::array();
  for (const auto& [name, reason] : left_out) list.push_back({{"name", name}, {"reason", reason}});
  return list;
}

JobResult attempt(const Report& report, const Layer& job) {
  try {
    return report.work(job);
  } catch (const Error& error) {
    return {fmt::format("FAILED: {}", error.what()), {{"failure", error.what()}}, true};
  }
}

}  // namespace

std::string format_seconds(double seconds) {
  if (seconds < 1e-3) return fmt::format("{:.1f} us", seconds * 1e6);
  return seconds < 1 ? fmt::format("{:.2f} ms", seconds * 1e3) : fmt::format("{:.2f} s", seconds);
}

std::string format_bytes(std::size_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  std::string_view prefixes = "KMGT";
  while (value >= 1024 && prefixes.size() > 1) {
    value /= 1024;
    prefixes.remove_prefix(1);
  }
  return fmt::format("{:.1f} {}iB", value, prefixes.front());
}

std::string format_throughput(double flops, double seconds) {
  const double rate = seconds > 0 ? flops / seconds : 0;
  return rate < 1e12 ? fmt::format("{:.1f} GFLOP/s", rate / 1e9)
                     : fmt::format("{:.1f} TFLOP/s", rate / 1e12);
}

std::string format_lead(double ratio, Device device) {
  return device == Device::cpu() ? fmt::format("{:.0f}%", 100 * ratio)
                                 : fmt::format("{:.2f}x", ratio);
}

std::string format_time(const Candidate& candidate) {
  return fmt::format("{}{}", candidate.estimated ? "~" : "",
                     format_seconds(candidate.seconds.value_or(0)));
}

Json to_json(const Candidate& candidate) {
  Json fields{{"algorithm", candidate.algorithm}, {"config", candidate.config}};
  if (candidate.seconds) {
    fields["seconds"] = *candidate.seconds;
    fields["workspace_bytes"] = candidate.workspace_bytes;
    fields["estimated"] = candidate.estimated;
    fields["deterministic"] = candidate.deterministic;
    fields["half_accumulation"] = candidate.half_accumulation;
  } else {
    fields["reason"] = candidate.reason;
  }
  return fields;
}

Json to_json(const Statistics& statistics) {
  return {{"cache_hits", statistics.cache_hits},
          {"selections", statistics.selections},
          {"store_hits", statistics.store_hits},
          {"near_reuses", statistics.near_reuses},
          {"tunings", statistics.tunings},
          {"candidates_timed", statistics.candidates_timed},
          {"compilations", statistics.compilations},
          {"fallbacks", statistics.fallbacks},
          {"barred", statistics.barred},
          {"unchecked", statistics.unchecked},
          {"selecting_seconds", statistics.selecting_seconds},
          {"peak_workspace_bytes", statistics.peak_workspace_bytes}};
}

void print_json(const Json& document) {
  fmt::print("{}\n", document.dump(2, ' ', false, Json::error_handler_t::replace));
}

DeviceInfo device_of(Session& session) {
  // Opening a device that is not there gives the engine's account of why.
  session.engine.allocate(0, session.device);
  const std::vector<DeviceInfo> all = session.engine.devices();
  return *std::ranges::find(all, session.device, &DeviceInfo::device);
}

int run_report(Session& session, const Jobs& loaded, const Report& report) {
  const std::vector<Layer>& jobs = loaded.layers;
  const DeviceInfo device = device_of(session);
  const std::size_t width = label_width(jobs, report);
  if (!session.json) {
    print_lines(fmt::format("{}: {}", to_string(device.device), device.name));
    if (!report.headings.empty()) print_row("layer", width, report.headings);
  }

  Json results = Json::array();
  std::size_t failures = 0;
  Progress progress(jobs.size());
  for (std::size_t index = 0; index < jobs.size(); ++index) {
    const Layer& job = jobs[index];
    progress.begin(label_of(job));
    if (index % jobs_per_compilation == 0) compile_ahead(session, std::span(jobs).subspan(index));
    const JobResult result = attempt(report, job);
    progress.erase();
    failures += result.failed ? 1 : 0;
    if (session.json) {
      results.push_back(
          {{"name", job.name}, {"family", job.family}, {"problem", to_string(job.problem)}});
      results.back().update(result.fields);
    } else if (report.headings.empty()) {
      print_lines(fmt::format("\n{}\n{}", to_string(job.problem), result.text));
    } else {
      print_row(label_of(job), width, result.text);
    }
    std::fflush(stdout);
  }

  const JobResult summary =
      report.summary ? report.summary(failures) : JobResult{"", Json::object()};
  if (session.json) {
    Json document{{"device", to_string(device.device)},
                  {"device_name", device.name},
                  {"results", results},
                  {"left_out", json_of(loaded.left_out)},
                  {"failures", failures},
                  {"statistics", to_json(session.engine.statistics())}};
    document.update(summary.fields);
    print_json(document);
  } else {
    if (!summary.text.empty()) print_lines("\n" + summary.text);
    for (const std::string& line : describe(loaded.left_out)) print_lines("\n" + line);
  }
  return failures == 0 ? success : failure;
}

}  // namespace faltung::cli
