// The readers of each layer format. They only translate to fields; parse_layers makes the problems.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "problem/checked.hpp"
#include "problem/fields.hpp"

namespace faltung {

struct SourceLine {
  std::size_t number = 0;
  std::string_view text;
};

struct LayerRecord {
  std::size_t line = 0;
  std::string name = {};
  std::string family = {};
  Fields fields = {};
  std::optional<std::int64_t> cpu_batch = {};
};

/// Runs `work`, and puts the line's number before the message of any error in the input.
template <class Work>
auto at_line(std::size_t number, const Work& work) {
  try {
    return work();
  } catch (const InvalidArgument& error) {
    reject("line {}: {}", number, error.what());
  }
}

/// Each layer takes a few kilobytes of memory.
inline void check_layer_count(std::size_t count, std::size_t line) {
  constexpr std::size_t most = 250'000;
  if (count > most)
    reject("line {}: the list goes on, expected at most {} rows or layers", line, most);
}

bool is_table_header(std::string_view line);
/// The first line is the header.
std::vector<LayerRecord> read_table(const std::vector<SourceLine>& lines);

bool starts_like_benchdnn(std::string_view line);
std::vector<LayerRecord> read_benchdnn(const std::vector<SourceLine>& lines);

}  // namespace faltung
