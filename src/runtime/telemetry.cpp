#include "runtime/telemetry.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "runtime/background.hpp"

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

void Telemetry::flush() {
  if (!sink_ || background_stop() != nullptr) return;
  const std::scoped_lock lock(logging_);
  std::unique_lock taking(counting_);
  const std::vector<std::string> lines = std::exchange(unwritten_, {});
  taking.unlock();
  for (const std::string& line : lines) {
    try {
      sink_(line);
    } catch (...) {  // NOLINT(bugprone-empty-catch): it would pass for a fault of a candidate.
    }
  }
}

void Telemetry::emit(std::string line) {
  std::ranges::replace(line, '\n', ' ');
  std::unique_lock lock(counting_);
  unwritten_.push_back(std::move(line));
  lock.unlock();
  flush();
}

}  // namespace faltung
