// Where Linux states the limits of this process.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace faltung {

/// The folders of the process's groups for a controller, such as "cpu", and of all groups above
/// them, since any may set the limit. They are of both versions of cgroups, and need not exist.
std::vector<std::filesystem::path> control_groups(const std::filesystem::path& root,
                                                  std::string_view controller);

}  // namespace faltung
