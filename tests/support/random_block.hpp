// Seeded random blocks around the random problems.
#pragma once

#include <optional>

#include "support/random_problem.hpp"

namespace faltung::test {

/// Nothing if the seed gives a pass without blocks, or parts that do not fit its problem.
std::optional<Problem> random_block(Flavour flavour, std::uint64_t seed);

}  // namespace faltung::test
