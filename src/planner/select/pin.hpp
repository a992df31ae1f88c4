// The name of an algorithm or of one candidate: ALGORITHM[:CONFIG][(PIN)]..., with a pin in
// parentheses for each part of a rewrite.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace faltung {

struct Pin {
  /// Throws InvalidArgument. An empty text pins nothing.
  explicit Pin(std::string_view text);

  /// A rewrite that the pin does not name hands the whole pin on to its first part, as a way to
  /// reach the algorithm.
  std::string for_part(std::string_view rewrite, std::size_t index) const;

  std::string text;
  std::string algorithm;
  std::optional<std::string> config;
  std::vector<std::string> parts;
};

}  // namespace faltung
