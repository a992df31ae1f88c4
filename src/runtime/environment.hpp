// Environment variables, which a program with raised privileges does not trust.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace faltung {

/// An empty one counts as unset.
inline std::optional<std::string> environment(const char* name) {
  const char* value = secure_getenv(name);
  return value == nullptr || *value == '\0' ? std::nullopt : std::optional<std::string>(value);
}

}  // namespace faltung
