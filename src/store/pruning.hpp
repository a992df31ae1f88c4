// Keeps a folder of records within its size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "store/tier.hpp"

namespace faltung {

/// What a file takes of the disk, in whole blocks.
std::uint64_t footprint_of(std::uint64_t bytes);

/// Removes those of `items` that dead writers left, and then the records unused longest until the
/// rest take at most `max_bytes`. Returns how many records went. Throws Error.
std::size_t prune_to_size(const StoreTier& tier, std::vector<StoreTier::Item> items,
                          std::uint64_t max_bytes);

}  // namespace faltung
