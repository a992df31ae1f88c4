// Tables with one layer per row, separated by tabs, commas or semicolons.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "problem/importers/importers.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

constexpr std::array<std::string_view, 5> required_columns{"batch", "in_channels", "size",
                                                           "out_channels", "kernel"};
constexpr std::array<std::string_view, 4> optional_columns{"name", "family", "pass", "cpu_batch"};

using Row = std::map<std::string, std::string, std::less<>>;

char separator_of(std::string_view header) {
  return std::ranges::max({'\t', ',', ';'}, {},
                          [&](char separator) { return std::ranges::count(header, separator); });
}

// A cell in double quotes may hold the separator, and doubles a quote of its own.
std::vector<std::string> split_cells(std::string_view line, char separator) {
  std::vector<std::string> cells(1);
  bool in_quotes = false;
  for (std::size_t at = 0; at < line.size(); ++at) {
    if (line[at] == '"' && in_quotes && line.substr(at + 1, 1) == "\"") {
      cells.back() += line[at++];
    } else if (line[at] == '"' && (in_quotes || trim(cells.back()).empty())) {
      in_quotes = !in_quotes;
    } else if (line[at] == separator && !in_quotes) {
      cells.emplace_back();
    } else {
      cells.back() += line[at];
    }
  }
  for (std::string& cell : cells) cell = std::string(trim(cell));
  return cells;
}

std::vector<std::string> column_names(std::string_view header) {
  return split_cells(lower_case(header), separator_of(header));
}

void check_columns(const std::vector<std::string>& columns) {
  for (const std::string_view required : required_columns) {
    if (std::ranges::count(columns, required) == 0) {
      reject("the header has no column {}, expected {}", required,
             fmt::join(required_columns, ", "));
    }
  }
  for (const std::string& column : columns) {
    if (column.empty()) continue;
    if (std::ranges::count(columns, column) > 1) {
      reject("the header has column {} twice, expected it once", quote(column));
    }
    // Skipping a misspelt "stride" would silently give another layer.
    if (std::ranges::count(required_columns, column) == 0 &&
        std::ranges::count(optional_columns, column) == 0 && !is_problem_field(column)) {
      reject("the header has column {}, expected {}, {} or a field such as stride", quote(column),
             fmt::join(required_columns, ", "), fmt::join(optional_columns, ", "));
    }
  }
}

Row read_row(const std::vector<std::string>& columns, const std::vector<std::string>& cells) {
  Row row;
  for (std::size_t index = 0; index < cells.size(); ++index) {
    if (cells[index].empty()) continue;
    if (index >= columns.size() || columns[index].empty()) {
      reject("cell {} holds {}, expected nothing where the header names no column", index + 1,
             quote(cells[index]));
    }
    const bool is_label = columns[index] == "name" || columns[index] == "family";
    row[columns[index]] = is_label ? cells[index] : lower_case(cells[index]);
  }
  if (!row.empty() && cells.size() < columns.size() && !columns[cells.size()].empty()) {
    reject("the row has {} cells, expected {} like the header", cells.size(), columns.size());
  }
  return row;
}

LayerRecord record_from(std::size_t line, Row row) {
  const auto integer = [&](const std::string& key) { return parse_integer(key, row[key]); };
  const std::int64_t groups = row.contains("groups") ? integer("groups") : 1;
  const std::int64_t channels = integer("in_channels");
  if (groups < 1 || channels % groups != 0) {
    reject("groups is {}, expected a divisor of in_channels={}", groups, channels);
  }
  const Dims size = parse_dims("size", row["size"]);
  const Dims kernel = parse_dims("kernel", row["kernel"]);
  Dims x{integer("batch"), channels};
  Dims w{integer("out_channels"), channels / groups};
  for (const std::int64_t extent : size) x.push_back(extent);
  for (int axis = 0; axis < (kernel.size() == 1 ? size : kernel).size(); ++axis) {
    w.push_back(kernel[kernel.size() == 1 ? 0 : axis]);
  }

  LayerRecord record{line, row["name"], row["family"], {row["pass"], {}}};
  if (row.contains("cpu_batch")) record.cpu_batch = integer("cpu_batch");
  std::erase_if(row, [](const auto& cell) { return !is_problem_field(cell.first); });
  row["x"] = to_string(x);
  row["w"] = to_string(w);
  record.fields.values = std::move(row);
  return record;
}

}  // namespace

bool is_table_header(std::string_view line) {
  return line.find('=') == std::string_view::npos &&
         std::ranges::count_if(column_names(line), [](const std::string& column) {
           return std::ranges::count(required_columns, column) > 0;
         }) >= 2;
}

std::vector<LayerRecord> read_table(const std::vector<SourceLine>& lines) {
  const SourceLine& header = lines.front();
  const std::vector<std::string> columns = column_names(header.text);
  at_line(header.number, [&] { check_columns(columns); });
  const char separator = separator_of(header.text);
  std::vector<LayerRecord> records;
  for (auto line = lines.begin() + 1; line != lines.end(); ++line) {
    at_line(line->number, [&] {
      Row row = read_row(columns, split_cells(line->text, separator));
      if (!row.empty()) records.push_back(record_from(line->number, std::move(row)));
    });
  }
  return records;
}

}  // namespace faltung
