// What each parser must do with any bytes at all, for libFuzzer and for the seeded tests.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace faltung::test {

struct Parser {
  std::string_view name;
  /// Whether it accepted the bytes. It throws if it broke a promise.
  bool (*accepts)(std::string_view bytes);
  /// Valid inputs to start from.
  std::vector<std::string> samples;
};

const std::vector<Parser>& parsers();

}  // namespace faltung::test
