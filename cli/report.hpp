// Results on standard output: a table that grows as they come, or one JSON document at the end.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "jobs.hpp"

namespace faltung::cli {

using Json = nlohmann::ordered_json;

std::string format_seconds(double seconds);
std::string format_bytes(std::size_t bytes);
std::string format_throughput(double flops, double seconds);
/// Of a yardstick's time to ours: a speed-up on a GPU, and a share of the peak on a CPU.
std::string format_lead(double ratio, Device device);
/// With a tilde before an estimate.
std::string format_time(const Candidate& candidate);

Json to_json(const Candidate& candidate);
Json to_json(const Statistics& statistics);
void print_json(const Json& document);

DeviceInfo device_of(Session& session);

struct JobResult {
  /// What follows the layer's label in the table.
  std::string text;
  Json fields;
  bool failed = false;
};

struct Report {
  /// The headings over JobResult::text.
  std::string headings;
  std::function<JobResult(const Layer&)> work;
  /// Its text ends the table, and its fields join the JSON document.
  std::function<JobResult(std::size_t failures)> summary = {};
};

/// Works through the jobs with a progress bar. One that fails is reported, and the rest go on.
int run_report(Session& session, const Jobs& loaded, const Report& report);

}  // namespace faltung::cli
