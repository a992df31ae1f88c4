#include "faltung/layers.hpp"

#include <algorithm>

#include "problem/importers/importers.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

// Drops a byte-order mark, blank lines and comment lines.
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

std::string take(Fields& fields, const std::string& key) {
  auto node = fields.values.extract(key);
  return node ? std::move(node.mapped()) : std::string();
}

std::vector<LayerRecord> read_text_form(const std::vector<SourceLine>& lines) {
  std::vector<LayerRecord> records;
  records.reserve(lines.size());
  for (const SourceLine& line : lines) {
    Fields fields = at_line(
        line.number, [&] { return split_fields(line.text.substr(0, line.text.find(" #"))); });
    std::string name = take(fields, "name");
    std::string family = take(fields, "family");
    records.push_back({line.number, std::move(name), std::move(family), std::move(fields)});
  }
  return records;
}

std::vector<LayerRecord> read_records(std::vector<SourceLine> lines) {
  if (lines.empty()) return {};
  if (starts_like_benchdnn(lines.front().text)) return read_benchdnn(lines);
  // A table may have a title above its header, but a line with fields is never taken for one.
  const auto header = std::ranges::find_if(lines, [](const SourceLine& line) {
    return line.text.find("x=") != std::string_view::npos || is_table_header(line.text);
  });
  if (header == lines.end() || !is_table_header(header->text)) return read_text_form(lines);
  lines.erase(lines.begin(), header);
  return read_table(lines);
}

void set_batch(Fields& fields, std::int64_t batch) {
  for (const char* key : {"x", "y"}) {
    const auto found = fields.values.find(key);
    if (found == fields.values.end()) continue;
    Dims shape = parse_dims(key, found->second);
    shape[0] = batch;
    found->second = to_string(shape);
  }
}

std::vector<Problem> problems_of(const Fields& fields, const std::vector<Pass>& wanted) {
  const Problem named = problem_from(fields);
  if (!fields.operation.empty()) {
    if (wanted.empty() || std::ranges::count(wanted, named.pass()) > 0) return {named};
    return {};
  }
  const std::vector usual{Pass::forward, Pass::backward_data, Pass::backward_filter};
  // The bias and the activation of a layer belong to its forward pass.
  Fields backward = fields;
  for (const char* key : {"bias", "bias_strides", "bias_align", "activation"}) take(backward, key);
  std::vector<Problem> problems;
  for (const Pass pass : wanted.empty() ? usual : wanted) {
    backward.operation = to_string(pass);
    problems.push_back(pass == Pass::forward ? named : problem_from(backward));
  }
  return problems;
}

}  // namespace

std::vector<Layer> parse_layers(std::string_view contents, const LayerOptions& options) {
  if (contents.size() > most_layer_list_bytes)
    reject("the list is longer than {} MiB, expected at most that", most_layer_list_bytes >> 20U);
  const Fields defaults = split_fields(options.defaults);
  if (!defaults.operation.empty()) {
    reject("the defaults start with {}, expected only fields", quote(defaults.operation));
  }
  std::vector<Layer> layers;
  for (LayerRecord& record : read_records(significant_lines(contents))) {
    const auto listed = options.device == Device::cpu() ? record.cpu_batch : std::nullopt;
    const auto batch = options.batch ? options.batch : listed;
    if (!options.batch && listed == 0) continue;
    at_line(record.line, [&] {
      record.fields.values.insert(defaults.values.begin(), defaults.values.end());
      if (batch) set_batch(record.fields, *batch);
      for (const Problem& problem : problems_of(record.fields, options.passes)) {
        layers.push_back({record.name, record.family, problem});
      }
    });
  }
  return layers;
}

}  // namespace faltung
