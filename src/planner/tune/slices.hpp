// A selection that is made in slices of time. Each slice starts it afresh, finds its races as the
// last one left them, and takes them at least one step further. No tensor is held in between.
#pragma once

#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "planner/tune/race.hpp"

namespace faltung {

/// It is no Error, and so drops no candidate on its way out.
class Paused : public std::exception {};

struct RaceProgress {
  std::unique_ptr<Race> race;
  std::optional<Pick> winner;
};

class Slices {
 public:
  /// On the back end's clock.
  void end_next_at(double deadline) { deadline_ = deadline; }
  bool is_over(double now) const { return now >= deadline_; }

  RaceProgress& progress_of(const RankingKey& key) { return races_[key.problem + key.layer.pin]; }

 private:
  double deadline_ = 0;
  /// A rewrite's parts have races of their own.
  std::map<std::string, RaceProgress> races_;
};

/// For after a step whose outcome the next slice will find.
inline void pause_if_due(const DeviceContext& context, const Request& request) {
  if (request.slices != nullptr && request.slices->is_over(context.backend.now())) throw Paused();
}

}  // namespace faltung
