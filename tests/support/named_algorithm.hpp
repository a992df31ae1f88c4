// Finds an algorithm for a test that calls it without the planner.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "algorithm/algorithm.hpp"

namespace faltung::test {

inline const Algorithm& named(const Registry& registry, std::string_view name) {
  const auto found = std::ranges::find(registry, name, &Algorithm::name);
  if (found == registry.end()) throw std::out_of_range("no algorithm " + std::string(name));
  return **found;
}

}  // namespace faltung::test
