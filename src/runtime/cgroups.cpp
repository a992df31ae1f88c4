#include "runtime/cgroups.hpp"

#include <algorithm>
#include <fstream>
#include <string>

#include "problem/text.hpp"

namespace faltung {

std::vector<std::filesystem::path> control_groups(const std::filesystem::path& root,
                                                  std::string_view controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  // Version 2 names no controllers, and has them all in one tree.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (!controllers.empty() && std::ranges::count(split(controllers, ','), controller) == 0)
      continue;
    const auto mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : controller);
    for (std::filesystem::path group = path;; group = group.parent_path()) {
      folders.push_back(mount / group.relative_path());
      if (!group.has_relative_path()) break;
    }
  }
  return folders;
}

}  // namespace faltung
