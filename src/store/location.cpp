#include "store/location.hpp"

#include "problem/text.hpp"
#include "runtime/environment.hpp"

namespace faltung {
namespace {

std::string default_folder() {
  // The XDG specification has relative paths ignored.
  if (const auto cache = environment("XDG_CACHE_HOME"); cache && cache->starts_with('/')) {
    return *cache + "/faltung";
  }
  const auto home = environment("HOME");
  return home ? *home + "/.cache/faltung" : "";
}

Path anchored(const std::string& path) {
  std::error_code ignored;
  return path.empty() ? Path() : std::filesystem::absolute(path, ignored);
}

}  // namespace

StoreSettings StoreSettings::parse(std::string_view text) {
  const std::vector<std::string_view> paths = split(text, ':');
  StoreSettings settings;
  if (!paths.front().empty()) settings.folder = paths.front() == "none" ? "" : paths.front();
  settings.read_only.assign(paths.begin() + 1, paths.end());
  return settings;
}

StoreLocation locate_store(const StoreSettings& settings) {
  const StoreSettings inherited =
      settings.folder ? StoreSettings{.folder = settings.folder}
                      : StoreSettings::parse(environment("FALTUNG_STORE").value_or(""));
  StoreLocation location{anchored(inherited.folder ? *inherited.folder : default_folder()), {}};
  for (const StoreSettings* source : {&settings, &inherited}) {
    for (const std::string& path : source->read_only) {
      if (!path.empty()) location.read_only.push_back(anchored(path));
    }
  }
  return location;
}

}  // namespace faltung
