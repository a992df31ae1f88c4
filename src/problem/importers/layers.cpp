#include "faltung/layers.hpp"

#include <algorithm>

#include "problem/importers/importers.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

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

std::vector<LayerRecord> read_records(std::string_view contents, const LayerOptions& options) {
  for (const auto read_log : {read_onednn_log, read_miopen_log, read_cudnn_log}) {
    if (LogRecords records = read_log(contents, options)) return std::move(*records);
  }
  std::vector<SourceLine> lines = significant_lines(contents);
  if (lines.empty()) return {};
  if (starts_like_benchdnn(lines.front().text)) return read_benchdnn(lines, options);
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

Problem problem_of(const LayerRecord& record, Pass pass) {
  Fields fields = record.fields;
  if (pass != Pass::forward) {
    for (const char* key : {"activation", "slope", "input_activation", "input_slope"})
      take(fields, key);
  }
  if (pass != Pass::forward && (pass != Pass::backward_filter || record.is_transposed)) {
    for (const char* key : {"bias", "bias_strides", "bias_align"}) take(fields, key);
  }
  if (record.is_transposed && pass == Pass::backward_bias) {
    fields.values["y"] = take(fields, "x");
    take(fields, "y_strides");
  } else if (record.is_transposed && pass != Pass::backward_filter) {
    pass = pass == Pass::forward ? Pass::backward_data : Pass::forward;
  }
  fields.operation = to_string(pass);
  return problem_from(fields);
}

std::vector<Problem> problems_of(const LayerRecord& record, const std::vector<Pass>& wanted) {
  const auto is_wanted = [&](Pass pass) {
    return wanted.empty() || std::ranges::count(wanted, pass) > 0;
  };
  const Problem named = problem_from(record.fields);
  if (!record.fields.operation.empty())
    return is_wanted(named.pass()) ? std::vector{named} : std::vector<Problem>();
  std::vector<Pass> passes = record.passes.empty() ? wanted : record.passes;
  if (passes.empty()) passes = {Pass::forward, Pass::backward_data, Pass::backward_filter};
  std::vector<Problem> problems;
  for (const Pass pass : passes) {
    // Where a list asks for both gradients, the filter's pass gives them.
    const bool is_side_output = pass == Pass::backward_bias && !record.passes.empty() &&
                                !record.is_transposed && is_wanted(Pass::backward_filter);
    if (is_wanted(pass) && !is_side_output) problems.push_back(problem_of(record, pass));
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
  for (LayerRecord& record : read_records(contents, options)) {
    const auto listed = options.device == Device::cpu() ? record.cpu_batch : std::nullopt;
    const auto batch = options.batch ? options.batch : listed;
    if (!options.batch && listed == 0) continue;
    at_line(record.line, [&] {
      record.fields.values.insert(defaults.values.begin(), defaults.values.end());
      if (batch) set_batch(record.fields, *batch);
      for (const Problem& problem : problems_of(record, options.passes)) {
        layers.push_back({record.name, record.family, problem});
      }
    });
  }
  return layers;
}

}  // namespace faltung
