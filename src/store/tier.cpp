#include "store/tier.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <limits>

#include "problem/checked.hpp"
#include "problem/text.hpp"
#include "runtime/digest.hpp"

namespace faltung {
namespace {

namespace fs = std::filesystem;

// Each format has folders of its own, so that an older release never overwrites a newer record.
constexpr const char* rankings_folder = "rankings-v1";
constexpr const char* kernels_folder = "kernels-v1";
constexpr std::uint64_t most_record_bytes = std::uint64_t{256} << 20U;
constexpr std::string_view extension = ".json";
constexpr std::size_t digest_length = 16;

bool is_digest_name(std::string_view name) {
  return name.size() == digest_length + extension.size() && name.ends_with(extension) &&
         name.find_first_not_of("0123456789abcdef") == digest_length;
}

std::string digest_of_lines(std::string_view first, std::string_view second,
                            std::string_view third) {
  return hex_digest_of(fmt::format("{}\n{}\n{}", first, second, third));
}

}  // namespace

Path place_of(const LayerKey& key) {
  return Path(rankings_folder) / digest_of_lines(key.device, key.layer, key.pin);
}

Path place_of(const RankingKey& key) {
  return place_of(key.layer) /
         fmt::format("{}-{}{}", fmt::join(key.sizes, "x"), hex_digest_of(key.problem), extension);
}

Path place_of(const KernelKey& key) {
  return Path(kernels_folder) /
         digest_of_lines(key.compiler, key.name, key.source).append(extension);
}

Path place_of(const Record& record) {
  if (const auto* ranking = std::get_if<Ranking>(&record)) return place_of(ranking->key);
  if (const auto* kernel = std::get_if<StoredKernel>(&record)) return place_of(kernel->key);
  return {};
}

std::vector<std::int64_t> sizes_in_name(const std::string& name) {
  const std::vector<std::string_view> halves = split(name, '-');
  if (halves.size() != 2 || !is_digest_name(halves[1])) return {};
  std::vector<std::int64_t> sizes;
  for (const std::string_view piece : split(halves[0], 'x')) {
    const char* const first = piece.data();
    const char* const last = first + piece.size();
    const auto [stop, error] = std::from_chars(first, last, sizes.emplace_back());
    if (error != std::errc() || stop != last) return {};
  }
  return sizes;
}

Export read_export(const Path& file) {
  const auto contents = read_whole(file, std::numeric_limits<std::uint64_t>::max());
  if (!contents)
    reject("cannot read {}: {}", file.string(), std::generic_category().message(errno));
  const std::vector<std::string_view> lines = split(*contents, '\n');
  std::size_t announced = 0;
  try {
    announced = decode_export_header(lines.front());
  } catch (const InvalidArgument& error) {
    reject("cannot read {}: {}", file.string(), error.what());
  }
  Export result;
  for (std::size_t number = 1; number < lines.size(); ++number) {
    if (trim(lines[number]).empty()) continue;
    if (const Path place = place_of(decode(lines[number])); place.empty()) {
      ++result.skipped;
    } else {
      result.texts[place] = std::string(trim(lines[number])) + "\n";
    }
  }
  // A file that was cut short lacks whole lines.
  result.skipped = std::max(result.skipped, announced - std::min(announced, result.texts.size()));
  return result;
}

const std::optional<Export>& StoreTier::exported() const {
  std::call_once(opened_, [&] {
    if (std::error_code ignored; !fs::is_regular_file(root_, ignored)) return;
    try {
      exported_ = read_export(root_);
    } catch (const Error& error) {
      fault_ = error.what();
    }
  });
  return exported_;
}

Path StoreTier::file_of(const Path& place) const { return exported() ? root_ : root_ / place; }

const std::string& StoreTier::fault() const {
  exported();
  return fault_;
}

std::optional<std::string> StoreTier::read(const Path& place) const {
  const auto& file = exported();
  if (!file) return read_whole(root_ / place, most_record_bytes);
  const auto found = file->texts.find(place);
  return found == file->texts.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::string> StoreTier::names_in(const Path& folder) const {
  std::vector<std::string> names;
  if (const auto& file = exported()) {
    for (auto record = file->texts.lower_bound(folder);
         record != file->texts.end() && record->first.parent_path() == folder; ++record) {
      names.push_back(record->first.filename());
    }
  } else {
    for_each_entry(root_ / folder,
                   [&](const auto& entry) { names.push_back(entry.path().filename()); });
  }
  return names;
}

std::vector<StoreTier::Item> StoreTier::items() const {
  std::vector<Item> items;
  if (const auto& file = exported()) {
    for (const auto& [place, text] : file->texts) items.push_back({place, text.size()});
    return items;
  }
  std::vector<Path> folders{kernels_folder};
  for (const std::string& name : names_in(rankings_folder)) {
    folders.push_back(Path(rankings_folder) / name);
  }
  const auto now = fs::file_time_type::clock::now();
  for (const Path& folder : folders) {
    for (const std::string& name : names_in(folder)) {
      const bool is_unfinished = name.starts_with(unfinished_prefix);
      if (!is_unfinished && !is_digest_name(name) && sizes_in_name(name).empty()) continue;
      std::error_code gone;
      const std::uint64_t bytes = fs::file_size(root_ / folder / name, gone);
      if (gone) continue;
      const auto changed = fs::last_write_time(root_ / folder / name, gone);
      if (!gone) items.push_back({folder / name, bytes, now - changed, is_unfinished});
    }
  }
  std::ranges::sort(items, {}, &Item::place);
  return items;
}

void StoreTier::write(const Path& place, const std::string& text) const {
  const Path file = root_ / place;
  // Another process may remove the folder, as an empty one, between the two steps.
  for (int tries_left = 3;; --tries_left) {
    std::error_code error;
    fs::create_directories(file.parent_path(), error);
    try {
      if (error) throw Error(fmt::format("cannot write {}: {}", file.string(), error.message()));
      write_whole(file, text);
      return;
    } catch (const Error&) {
      if (tries_left == 1) throw;
    }
  }
}

bool StoreTier::remove(const Path& place) const {
  const Path file = root_ / place;
  std::error_code error;
  const bool removed = fs::remove(file, error);
  if (error) throw Error(fmt::format("cannot remove {}: {}", file.string(), error.message()));
  // It stays unless it is empty.
  if (fs::is_directory(fs::symlink_status(file.parent_path(), error))) {
    fs::remove(file.parent_path(), error);
  }
  return removed;
}

}  // namespace faltung
