// Seeded random blocks around the random problems.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "support/random_problem.hpp"

namespace faltung::test {

/// Nothing if the seed gives a pass without blocks, or parts that do not fit its problem.
std::optional<Problem> random_block(Flavour flavour, std::uint64_t seed);

/// For each family of GPU kernels, the texts of what it fuses in training, without a type or a
/// layout.
std::vector<std::pair<std::string, std::string>> training_blocks();

}  // namespace faltung::test
