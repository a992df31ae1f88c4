#include "runtime/telemetry.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace faltung {

Statistics Telemetry::totals() const {
  const std::scoped_lock lock(counting_);
  return totals_;
}

void Telemetry::log(const Problem& problem, Device device, std::string_view message) {
  if (sink_)
    emit(fmt::format("{} # faltung {}: {}", to_string(problem), to_string(device), message));
}

void Telemetry::log(std::string_view message) {
  if (sink_) emit(fmt::format("# faltung: {}", message));
}

void Telemetry::emit(std::string line) {
  std::ranges::replace(line, '\n', ' ');
  const std::scoped_lock lock(logging_);
  try {
    sink_(line);
  } catch (...) {  // NOLINT(bugprone-empty-catch): it would pass for a fault of a candidate.
  }
}

}  // namespace faltung
