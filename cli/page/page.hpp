// The results of `faltung bench` as one HTML page, which has no script and loads nothing.
#pragma once

#include <string>
#include <vector>

#include "faltung/faltung.hpp"

namespace faltung::cli {

struct Measurement {
  Layer job;
  /// With the benchmark's time, or with the reason for a failure.
  Candidate pick;
  /// The time of cuDNN's best, or on a CPU the time at the FMA peak. 0 where there is none.
  double yardstick_seconds = 0;
  std::string cudnn_pick = {};

  double seconds() const { return pick.seconds.value_or(0); }
};

/// It measures the device's roofs.
std::string make_page(const DeviceInfo& device, const std::vector<Measurement>& measurements,
                      const std::vector<Omission>& left_out);

}  // namespace faltung::cli
