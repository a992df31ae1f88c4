// The functional shapes of oneDNN's benchdnn, which the repository does not hold.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "faltung/layers.hpp"

namespace faltung::test {

inline constexpr std::size_t functional_shape_count = 34027;

/// In the same order on every machine, or nothing if FALTUNG_PUBLIC_DATA is not set.
inline std::optional<std::vector<Layer>> functional_shapes(const LayerOptions& options) {
  const char* root = std::getenv("FALTUNG_PUBLIC_DATA");
  if (root == nullptr) return std::nullopt;
  const std::filesystem::directory_iterator folder(root + std::string("/benchdnn/functional"));
  std::vector<Layer> layers;
  for (const auto& path : std::set<std::filesystem::path>(begin(folder), end(folder))) {
    if (!path.filename().string().starts_with("shapes_")) continue;
    std::ostringstream contents;
    contents << std::ifstream(path).rdbuf();
    for (Layer& layer : parse_layers(contents.str(), options)) layers.push_back(std::move(layer));
  }
  return layers;
}

}  // namespace faltung::test
