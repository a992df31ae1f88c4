// The public Store: upkeep that reads every record, and reports failures instead of hiding them.
#include "faltung/store.hpp"

#include <deque>

#include "problem/checked.hpp"
#include "store/location.hpp"
#include "store/pruning.hpp"

namespace faltung {
namespace {

StoredRecord describe(const Record& record) {
  StoredRecord described;
  if (const auto* ranking = std::get_if<Ranking>(&record)) {
    described.kind = StoredRecord::Kind::ranking;
    described.made_for = ranking->key.layer.device;
    described.subject = ranking->key.problem;
    const auto& candidates = ranking->candidates;
    if (!candidates.empty() && candidates.front().outcome == Outcome::timed) {
      described.pick = name_of(candidates.front());
    }
  } else if (const auto* kernel = std::get_if<StoredKernel>(&record)) {
    described.kind = StoredRecord::Kind::kernel;
    described.made_for = kernel->key.compiler;
    described.subject = kernel->key.name;
  } else {
    described.subject = std::get<Unreadable>(record).reason;
  }
  return described;
}

}  // namespace

struct Store::State {
  bool sees(const Record& record) const {
    if (!only) return true;
    if (const auto* ranking = std::get_if<Ranking>(&record)) {
      return ranking->key.layer.device.starts_with(only->name + "; ");
    }
    return std::holds_alternative<StoredKernel>(record) && only->device != Device::cpu();
  }

  // Calls `visit` with each item, its text and its record.
  template <class Visit>
  void for_each_record(const StoreTier& tier, const Visit& visit) const {
    if (!tier.fault().empty()) throw InvalidArgument(tier.fault());
    for (const StoreTier::Item& item : tier.items()) {
      if (item.is_unfinished) continue;
      const std::optional<std::string> text = tier.read(item.place);
      if (!text && errno == ENOENT) continue;
      Record record = text ? decode(*text) : Unreadable{std::generic_category().message(errno)};
      if (const Path place = place_of(record); !place.empty() && place != item.place) {
        record = Unreadable{"it is another's record"};
      }
      if (sees(record)) visit(item, text.value_or(""), record);
    }
  }

  const StoreTier& writable() const {
    if (!first_is_writable) reject("the store has no folder, expected one to change");
    const Path& root = tiers.front().root();
    if (std::error_code ignored; std::filesystem::is_regular_file(root, ignored)) {
      reject("the store {} is a file, expected a folder to change", root.string());
    }
    return tiers.front();
  }

  std::optional<DeviceInfo> only;
  std::uint64_t max_bytes = 0;
  bool first_is_writable = false;
  std::deque<StoreTier> tiers;
};

Store::Store(const StoreSettings& settings, std::optional<DeviceInfo> only)
    : state_(std::make_shared<State>()) {
  const StoreLocation location = locate_store(settings);
  state_->only = std::move(only);
  state_->max_bytes = settings.max_bytes;
  state_->first_is_writable = !location.folder.empty();
  if (state_->first_is_writable) state_->tiers.emplace_back(location.folder);
  for (const Path& path : location.read_only) state_->tiers.emplace_back(path);
}

std::vector<StoredRecord> Store::list() const {
  std::vector<StoredRecord> records;
  for (const StoreTier& tier : state_->tiers) {
    state_->for_each_record(tier,
                            [&](const StoreTier::Item& item, const auto&, const Record& record) {
                              StoredRecord& described = records.emplace_back(describe(record));
                              described.path = tier.file_of(item.place);
                              described.bytes = item.bytes;
                            });
  }
  return records;
}

Store::Transfer Store::export_to(const std::string& file) const {
  // Of two records for one place, it takes the one that an engine would use.
  std::map<Path, std::pair<Select, std::string>> chosen;
  Transfer transfer;
  for (const StoreTier& tier : state_->tiers) {
    state_->for_each_record(
        tier, [&](const StoreTier::Item& item, std::string text, const Record& record) {
          if (std::holds_alternative<Unreadable>(record)) {
            ++transfer.skipped;
            return;
          }
          const auto* ranking = std::get_if<Ranking>(&record);
          const Select effort = ranking != nullptr ? ranking->effort : Select::heuristic;
          // JSON has line breaks only between its values, where a formatter may have put them.
          std::erase(text, '\n');
          auto& [best, line] = chosen[item.place];
          if (line.empty() || effort > best) std::tie(best, line) = std::pair(effort, text + "\n");
        });
  }
  transfer.records = chosen.size();
  std::string contents = encode_export_header(chosen.size());
  for (const auto& [place, record] : chosen) contents += record.second;
  if (std::error_code ignored; std::filesystem::is_other(file, ignored)) {
    reject("{} is a device or a pipe, expected the name of a file", file);
  }
  write_whole(file, contents);
  return transfer;
}

Store::Transfer Store::import_from(const std::string& file) {
  const StoreTier& tier = state_->writable();
  const Export exported = read_export(file);
  Transfer transfer{.skipped = exported.skipped};
  for (const auto& [place, text] : exported.texts) {
    if (state_->only && !state_->sees(decode(text))) continue;
    tier.write(place, text);
    ++transfer.records;
  }
  return transfer;
}

std::size_t Store::prune(std::optional<double> max_days) {
  if (max_days && !(*max_days >= 0)) reject("max_days is {}, expected 0 or more", *max_days);
  const StoreTier& tier = state_->writable();
  std::vector<StoreTier::Item> kept = tier.items();
  std::erase_if(kept, [](const StoreTier::Item& item) { return !item.is_unfinished; });
  std::size_t removed = 0;
  state_->for_each_record(
      tier, [&](const StoreTier::Item& item, const auto&, const Record& record) {
        const auto* unreadable = std::get_if<Unreadable>(&record);
        const bool is_old = max_days && item.unused_for > *max_days * std::chrono::days(1);
        if (is_old || (unreadable != nullptr && !unreadable->is_newer)) {
          removed += tier.remove(item.place) ? 1 : 0;
        } else {
          kept.push_back(item);
        }
      });
  return removed + prune_to_size(tier, std::move(kept), state_->max_bytes);
}

std::size_t Store::clear() {
  const StoreTier& tier = state_->writable();
  std::size_t removed = 0;
  state_->for_each_record(tier, [&](const StoreTier::Item& item, const auto&, const Record&) {
    removed += tier.remove(item.place) ? 1 : 0;
  });
  for (const StoreTier::Item& item : tier.items()) {
    if (item.is_unfinished) tier.remove(item.place);
  }
  return removed;
}

}  // namespace faltung
