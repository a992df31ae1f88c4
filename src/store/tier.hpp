// One tier of the store: a folder of records, or an exported file that stands for one.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "store/files.hpp"
#include "store/record.hpp"

namespace faltung {

// Where records lie within a tier. A ranking's file starts with its sizes, so that the nearest
// one is found without opening any.
Path place_of(const LayerKey& key);
Path place_of(const RankingKey& key);
Path place_of(const KernelKey& key);
/// Empty for an unreadable record.
Path place_of(const Record& record);
/// Empty if the name is not that of a ranking.
std::vector<std::int64_t> sizes_in_name(const std::string& name);

struct Export {
  /// By place.
  std::map<Path, std::string> texts;
  std::size_t skipped = 0;
};

/// Throws InvalidArgument unless it is an exported file of a known format.
Export read_export(const Path& file);

/// Safe to share between threads.
class StoreTier {
 public:
  struct Item {
    Path place;
    std::uint64_t bytes = 0;
    std::chrono::duration<double> unused_for = {};
    bool is_unfinished = false;
  };

  explicit StoreTier(Path root) : root_(std::move(root)) {}

  const Path& root() const { return root_; }
  /// The file that holds the record.
  Path file_of(const Path& place) const;
  /// Why it is an exported file that holds nothing.
  const std::string& fault() const;

  std::optional<std::string> read(const Path& place) const;
  std::vector<std::string> names_in(const Path& folder) const;
  /// Only files that are named as Faltung names them.
  std::vector<Item> items() const;

  /// Throws Error.
  void write(const Path& place, const std::string& text) const;
  /// False if it was gone already. Throws Error.
  bool remove(const Path& place) const;

 private:
  const std::optional<Export>& exported() const;

  Path root_;
  mutable std::once_flag opened_;
  mutable std::optional<Export> exported_;
  mutable std::string fault_;
};

}  // namespace faltung
