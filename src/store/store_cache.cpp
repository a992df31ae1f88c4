#include "store/store_cache.hpp"

#include <algorithm>
#include <cmath>

#include "faltung/error.hpp"
#include "runtime/digest.hpp"
#include "store/location.hpp"
#include "store/pruning.hpp"

namespace faltung {
namespace {

// Longer than a kernel takes to compile. Its holder may have been stopped.
constexpr std::chrono::seconds longest_claim{10};

}  // namespace

StoreCache::StoreCache(const StoreSettings& settings, Telemetry& telemetry)
    : telemetry_(telemetry), max_bytes_(settings.max_bytes) {
  const StoreLocation location = locate_store(settings);
  first_is_writable_ = !location.folder.empty();
  if (first_is_writable_) tiers_.emplace_back(location.folder);
  for (const Path& path : location.read_only) {
    const StoreTier& tier = tiers_.emplace_back(path);
    if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
      telemetry_.log(fmt::format("the read-only store {} does not exist", path.string()));
    } else if (!tier.fault().empty()) {
      telemetry_.log(tier.fault());
    }
  }
}

template <class Kind>
std::optional<Kind> StoreCache::load(const StoreTier& tier, const Path& place) {
  const std::optional<std::string> text = tier.read(place);
  if (!text) return std::nullopt;
  Record record = decode(*text);
  Kind* const wanted = std::get_if<Kind>(&record);
  if (wanted == nullptr || place_of(wanted->key) != place) {
    const auto* unreadable = std::get_if<Unreadable>(&record);
    telemetry_.log(
        fmt::format("ignoring {}: {}", tier.file_of(place).string(),
                    unreadable != nullptr ? unreadable->reason : "it is another's record"));
    return std::nullopt;
  }
  if (first_is_writable_ && &tier == &tiers_.front()) mark_used(tier.root() / place);
  return std::move(*wanted);
}

std::optional<Ranking> StoreCache::find(const RankingKey& key) {
  std::optional<Ranking> best;
  for (const StoreTier& tier : tiers_) {
    std::optional<Ranking> found = load<Ranking>(tier, place_of(key));
    if (found && found->key == key && (!best || found->effort > best->effort)) {
      best = std::move(found);
    }
  }
  return best;
}

std::optional<Ranking> StoreCache::find_nearest(const LayerKey& key, const Distance& distance,
                                                const Filter& serves) {
  const Path folder = place_of(key);
  std::multimap<double, std::pair<const StoreTier*, Path>> by_distance;
  for (const StoreTier& tier : tiers_) {
    for (const std::string& name : tier.names_in(folder)) {
      const double apart = distance(sizes_in_name(name));
      if (std::isfinite(apart)) by_distance.emplace(apart, std::pair(&tier, folder / name));
    }
  }
  for (const auto& [apart, where] : by_distance) {
    std::optional<Ranking> found = load<Ranking>(*where.first, where.second);
    if (found && found->key.layer == key && serves(*found)) return found;
  }
  return std::nullopt;
}

void StoreCache::keep(const Ranking& ranking) {
  if (first_is_writable_) save(place_of(ranking.key), encode(ranking));
}

std::optional<std::string> StoreCache::find(const KernelKey& key) {
  for (const StoreTier& tier : tiers_) {
    std::optional<StoredKernel> found = load<StoredKernel>(tier, place_of(key));
    if (found && found->key == key) return std::move(found->binary);
  }
  return std::nullopt;
}

void StoreCache::keep(const KernelKey& key, const std::string& binary) {
  if (first_is_writable_) save(place_of(key), encode(StoredKernel{key, binary}));
}

std::shared_ptr<void> StoreCache::claim(const KernelKey& key) {
  if (!first_is_writable_) return nullptr;
  const Path file = tiers_.front().root() / place_of(key);
  return lock_file(file.parent_path() / (std::string(unfinished_prefix) + file.stem().string()),
                   longest_claim);
}

void StoreCache::save(const Path& place, const std::string& text) {
  const StoreTier& tier = tiers_.front();
  // Measuring the folder is slow, so it is done once for each sixteenth of the limit that is
  // written, and makes room for two. Short processes never write that much, so they also draw lots.
  const std::uint64_t step = max_bytes_ / 16 + 1;
  const std::uint64_t bytes = footprint_of(text.size());
  try {
    tier.write(place, text);
    const std::uint64_t unpruned = unpruned_bytes_ += bytes;
    if (unpruned < step && digest_of(text) % step >= bytes) return;
    unpruned_bytes_ = 0;
    prune_to_size(tier, tier.items(), max_bytes_ - max_bytes_ / 8);
  } catch (const Error& error) {
    if (!has_complained_.exchange(true)) telemetry_.log(error.what());
  }
}

}  // namespace faltung
