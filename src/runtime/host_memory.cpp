#include "runtime/host_memory.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>

#include "runtime/backend.hpp"
#include "runtime/cgroups.hpp"

namespace faltung {
namespace {

namespace fs = std::filesystem;

// Asking takes longer than filling a smaller block.
constexpr std::size_t least_checked_bytes = std::size_t{32} << 20U;

// The number after a word, or with no word the one that the file starts with.
std::optional<std::size_t> number_in(const fs::path& path, std::string_view after = "") {
  std::ifstream file(path);
  for (std::string word; word != after && file >> word;) continue;
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct GroupFiles {
  const char* limit;
  const char* usage;
  std::string_view cache_prefix;
};

std::optional<std::size_t> room_in_group(const fs::path& folder, const GroupFiles& files) {
  const auto limit = number_in(folder / files.limit);
  if (!limit) return std::nullopt;
  std::size_t used = number_in(folder / files.usage).value_or(0);
  for (const char* cache : {"active_file", "inactive_file"}) {
    const std::string name = std::string(files.cache_prefix) + cache;
    used -= std::min(used, number_in(folder / "memory.stat", name).value_or(0));
  }
  return *limit - std::min(*limit, used);
}

}  // namespace

std::size_t physical_memory() {
  return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

std::size_t available_memory(const fs::path& root) {
  const auto kibibytes = number_in(root / "proc/meminfo", "MemAvailable:");
  std::size_t room = kibibytes ? *kibibytes * 1024 : physical_memory();
  for (const fs::path& group : control_groups(root, "memory")) {
    for (const GroupFiles& version :
         {GroupFiles{"memory.max", "memory.current", ""},
          GroupFiles{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}})
      room = std::min(room, room_in_group(group, version).value_or(room));
  }
  return room;
}

void expect_room_on_host(std::size_t bytes) {
  if (bytes < least_checked_bytes) return;
  const std::size_t room =
      available_memory() + number_in("/proc/meminfo", "SwapFree:").value_or(0) * 1024;
  if (bytes > room)
    throw OutOfMemory(fmt::format("cannot allocate {} bytes on a host with {} free", bytes, room));
}

}  // namespace faltung
