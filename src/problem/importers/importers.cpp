#include "problem/importers/importers.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "problem/text.hpp"

namespace faltung {

std::vector<SourceLine> significant_lines(std::string_view contents) {
  if (contents.starts_with("\xef\xbb\xbf")) contents.remove_prefix(3);
  if (contents.find('\0') != std::string_view::npos) {
    reject("the layers hold a zero byte, expected UTF-8 text");
  }
  const char line_end = contents.find('\n') != std::string_view::npos ? '\n' : '\r';
  std::vector<SourceLine> lines;
  for (std::size_t number = 1; !contents.empty(); ++number) {
    const std::string_view line = contents.substr(0, contents.find(line_end));
    contents.remove_prefix(std::min(line.size() + 1, contents.size()));
    at_line(number, [&] { check_line_length(line); });
    const std::string_view text = trim(line);
    if (text.empty() || text.front() == '#') continue;
    lines.push_back({number, line});
    check_layer_count(lines.size(), number);
  }
  return lines;
}

std::vector<SourceLine> lines_after(std::string_view marker, std::string_view contents) {
  std::vector<SourceLine> lines;
  for (std::size_t number = 1; !contents.empty(); ++number) {
    const std::string_view line = contents.substr(0, contents.find('\n'));
    contents.remove_prefix(std::min(line.size() + 1, contents.size()));
    const std::size_t at = line.find(marker);
    if (at == std::string_view::npos || trim(line).starts_with('#') ||
        line.substr(0, at).find(" # ") != std::string_view::npos) {
      continue;
    }
    at_line(number, [&] { check_line_length(line.substr(at)); });
    lines.push_back({number, line.substr(at + marker.size())});
  }
  return lines;
}

void omit(const LayerOptions& options, std::size_t line, std::string name, std::string reason) {
  if (!options.omit) reject("line {}: {}", line, reason);
  options.omit({name.empty() ? fmt::format("line {}", line) : std::move(name), std::move(reason)});
}

void LoggedLayers::add(std::size_t line, const std::function<LayerRecord()>& read) {
  LayerRecord record;
  try {
    record = read();
    problem_from(record.fields);
  } catch (const InvalidArgument& error) {
    if (seen_.insert(error.what()).second) omit(options_, line, "", error.what());
    return;
  }
  record.line = line;
  std::string key = record.is_transposed ? "transposed" : "";
  for (const auto& [field, value] : record.fields.values)
    key += fmt::format(" {}={}", field, value);
  std::erase_if(record.passes, [&](Pass pass) {
    return !seen_.insert(key + std::string(to_string(pass))).second;
  });
  if (!record.passes.empty()) records_.push_back(std::move(record));
  check_layer_count(seen_.size(), line);
}

}  // namespace faltung
