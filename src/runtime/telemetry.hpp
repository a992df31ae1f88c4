// An engine's counters and log. Safe to share between threads.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "faltung/engine.hpp"

namespace faltung {

class Telemetry {
 public:
  using Sink = std::function<void(std::string_view line)>;

  explicit Telemetry(Sink sink = {}) : sink_(std::move(sink)) {}

  template <class Number>
  void add(Number Statistics::* counter, std::type_identity_t<Number> amount = 1) {
    const std::scoped_lock lock(counting_);
    totals_.*counter += amount;
  }
  Statistics totals() const;

  /// The problem comes first and the rest is a comment, so that a log is a file of layers.
  void log(const Problem& problem, Device device, std::string_view message);
  void log(std::string_view message);
  /// Hands the sink the lines of background work, which may not call it.
  void flush();

 private:
  void emit(std::string line);

  Sink sink_;
  std::mutex logging_;
  mutable std::mutex counting_;
  Statistics totals_;
  /// Under `counting_`.
  std::vector<std::string> unwritten_;
};

}  // namespace faltung
