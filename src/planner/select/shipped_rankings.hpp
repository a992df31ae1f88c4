// The rankings that the library holds for a device. They were made on another machine, and maybe by
// other code, so they only say what to try first. Safe to share between threads.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <span>
#include <string>

#include "faltung/problem.hpp"

namespace faltung {

class ShippedRankings {
 public:
  /// See Backend::shipped_rankings. They are read on first use.
  explicit ShippedRankings(std::span<const char* const> lines) : lines_(lines) {}

  /// The name of the winner on the most similar problem, which may have other channels and sizes.
  /// Empty if there is none with the same pass, type, layout and window.
  std::string winner_for(const Problem& problem) const;

 private:
  struct Entry {
    std::array<double, 4> place;
    std::string winner;
  };

  void read() const;

  std::span<const char* const> lines_;
  mutable std::once_flag is_read_;
  mutable std::multimap<std::string, Entry> by_kind_;
};

}  // namespace faltung
