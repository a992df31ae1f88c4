// What the parts of the page share.
#pragma once

#include <string>
#include <string_view>

namespace faltung::cli {

/// Names come from other people's models, so all text passes through here.
inline std::string escaped(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    if (std::string_view("&<>\"'").find(letter) == std::string_view::npos) {
      result += letter;
    } else {
      result += "&#" + std::to_string(letter) + ';';
    }
  }
  return result;
}

}  // namespace faltung::cli
