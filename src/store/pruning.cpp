#include "store/pruning.hpp"

#include <algorithm>

#include "problem/checked.hpp"

namespace faltung {

std::uint64_t footprint_of(std::uint64_t bytes) { return round_up<std::uint64_t>(bytes, 4096); }

std::size_t prune_to_size(const StoreTier& tier, std::vector<StoreTier::Item> items,
                          std::uint64_t max_bytes) {
  std::ranges::stable_sort(items, {}, &StoreTier::Item::unused_for);
  std::uint64_t total = 0;
  std::size_t removed = 0;
  for (const StoreTier::Item& item : items) {
    if (item.is_unfinished) {
      if (item.unused_for > std::chrono::hours(1)) tier.remove(item.place);
      continue;
    }
    total += footprint_of(item.bytes);
    if (total > max_bytes && tier.remove(item.place)) ++removed;
  }
  return removed;
}

}  // namespace faltung
