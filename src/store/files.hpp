// Whole files, read and written so that no reader ever sees half of one.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace faltung {

using Path = std::filesystem::path;

/// Starts the name of a file that is still being written, or whose writer died.
inline constexpr std::string_view unfinished_prefix = ".faltung-unfinished-";

/// Absent, with errno set, unless it is a regular file of at most `most_bytes` that can be read.
std::optional<std::string> read_whole(const Path& path, std::uint64_t most_bytes);

/// Writes aside and renames into place. Throws Error, and then leaves what was there.
void write_whole(const Path& path, std::string_view contents);

/// Makes the file, and holds a lock on it until the result goes, and the file with it. Null if that
/// cannot be done, or another has held the lock for all of `patience`. Throws Interrupted in
/// background work.
std::shared_ptr<void> lock_file(const Path& path, std::chrono::duration<double> patience);

/// Sets the time of last change to now, at most once an hour. Pruning goes by that time.
void mark_used(const Path& path) noexcept;

/// Calls `visit` with each directory_entry. A folder that cannot be read has none.
template <class Visit>
void for_each_entry(const Path& folder, const Visit& visit) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    visit(*entry);
  }
}

}  // namespace faltung
