// libFuzzer's entry points. FALTUNG_FUZZ names the parser, whose samples join the corpus in the
// folder that is the first argument. Without that variable it lists the parsers.
#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "fuzz/parsers.hpp"

namespace {
const faltung::test::Parser* chosen = nullptr;
}

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  const auto& parsers = faltung::test::parsers();
  const char* name = std::getenv("FALTUNG_FUZZ");
  const auto found =
      std::ranges::find(parsers, name != nullptr ? name : "", &faltung::test::Parser::name);
  if (found == parsers.end()) {
    for (const auto& parser : parsers) fmt::print("{}\n", parser.name);
    std::exit(name != nullptr ? 2 : 0);
  }
  chosen = &*found;
  if (*count < 2 || !std::filesystem::is_directory((*arguments)[1])) return 0;
  for (int number = 0; const std::string& sample : chosen->samples)
    std::ofstream(fmt::format("{}/sample-{}", (*arguments)[1], number++), std::ios::binary)
        << sample;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen->accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
