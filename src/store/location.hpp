// Which folders and files make up the store.
#pragma once

#include <string>
#include <vector>

#include "faltung/settings.hpp"
#include "store/files.hpp"

namespace faltung {

/// The paths are absolute, so that they survive a change of the working folder.
struct StoreLocation {
  /// Empty when nothing is to be written.
  Path folder;
  std::vector<Path> read_only;
};

/// Consults the environment where the settings leave the folder unset.
StoreLocation locate_store(const StoreSettings& settings);

}  // namespace faltung
