// The store as an engine uses it: an untrusted cache, in which every failure is a miss.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>

#include "runtime/kernel_cache.hpp"
#include "runtime/telemetry.hpp"
#include "store/tier.hpp"

namespace faltung {

/// Safe to share between threads, and its folder between processes.
class StoreCache final : public KernelCache {
 public:
  /// Infinite for sizes that are too far to serve.
  using Distance = std::function<double(std::span<const std::int64_t> sizes)>;
  using Filter = std::function<bool(const Ranking&)>;

  StoreCache(const StoreSettings& settings, Telemetry& telemetry);

  /// The one made with the most effort, and of those the one in the uppermost tier.
  std::optional<Ranking> find(const RankingKey& key);
  std::optional<Ranking> find_nearest(const LayerKey& key, const Distance& distance,
                                      const Filter& serves);
  void keep(const Ranking& ranking);

  std::optional<std::string> find(const KernelKey& key) override;
  void keep(const KernelKey& key, const std::string& binary) override;
  std::shared_ptr<void> claim(const KernelKey& key) override;
  void count_compilation() override { telemetry_.add(&Statistics::compilations); }

 private:
  template <class Kind>
  std::optional<Kind> load(const StoreTier& tier, const Path& place);
  void save(const Path& place, const std::string& text);

  Telemetry& telemetry_;
  std::uint64_t max_bytes_;
  bool first_is_writable_ = false;
  std::deque<StoreTier> tiers_;
  std::atomic<std::uint64_t> unpruned_bytes_ = 0;
  std::atomic<bool> has_complained_ = false;
};

}  // namespace faltung
