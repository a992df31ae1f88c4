// Tables with one layer per row, separated by tabs, commas or semicolons.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <utility>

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

// A cell in double quotes may hold separators and line ends, and doubles a quote of its own. The
// line goes on in the last of `cells`. Returns whether that one is still open.
bool add_cells(std::string_view line, char separator, bool in_quotes,
               std::vector<std::string>& cells) {
  for (std::size_t at = 0; at < line.size(); ++at) {
    if (line[at] == '"' && in_quotes && line.substr(at + 1, 1) == "\"") {
      cells.back() += line[at++];
    } else if (line[at] == '"' && (in_quotes || trim(cells.back()).empty())) {
      in_quotes = !in_quotes;
    } else if (line[at] == separator && !in_quotes) {
      cells.back() = std::string(trim(cells.back()));
      cells.emplace_back();
    } else {
      cells.back() += line[at];
    }
  }
  cells.back().erase(cells.back().find_last_not_of(" \t\r") + 1);
  cells.back() = in_quotes ? std::move(cells.back()) + ' ' : std::string(trim(cells.back()));
  return in_quotes;
}

std::vector<std::string> column_names(std::string_view header) {
  std::vector<std::string> names(1);
  add_cells(lower_case(header), separator_of(header), false, names);
  return names;
}

bool is_read(std::string_view column) {
  return std::ranges::count(required_columns, column) > 0 ||
         std::ranges::count(optional_columns, column) > 0 || is_problem_field(column);
}

// In insertions, deletions and replacements.
std::size_t edit_distance(std::string_view first, std::string_view second) {
  std::vector<std::size_t> row(second.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : first) {
    std::size_t diagonal = row[0]++;
    for (std::size_t at = 1; at < row.size(); ++at) {
      const std::size_t replaced = diagonal + (letter == second[at - 1] ? 0 : 1);
      diagonal = std::exchange(row[at], std::min({replaced, row[at] + 1, row[at - 1] + 1}));
    }
  }
  return row.back();
}

// The field that a column seems to mean, or nothing. Skipping it would silently give another layer.
std::string_view field_meant_by(std::string column) {
  std::ranges::replace(column, ' ', '_');
  // Each field with the other words that people have for it.
  constexpr std::array lookalikes{"stride s sh sw",
                                  "pad padding p ph pw",
                                  "dilation dilate rate d",
                                  "groups group g depthwise",
                                  "output_padding",
                                  "flip",
                                  "dtype type datatype data_type precision",
                                  "layout format data_format memory_format",
                                  "filter",
                                  "bias use_bias has_bias",
                                  "alpha",
                                  "beta",
                                  "activation act relu",
                                  "allow_tf32 tf32",
                                  "allow_half_accumulation",
                                  "deterministic",
                                  "allow_transforms",
                                  "pass direction dir transposed",
                                  "cpu_batch"};
  for (const char* line : lookalikes) {
    const std::vector<std::string_view> words = split_words(line);
    const std::string_view field = words.front();
    const std::string_view first_word =
        std::string_view(column).substr(0, column.find_first_of("_-"));
    const bool is_close =
        column.size() < 40 && edit_distance(column, field) <= (field.size() > 5 ? 2 : 1);
    if (is_close || first_word == field || std::ranges::count(words, column) > 0 ||
        (first_word.size() > 4 && std::ranges::count(words, first_word) > 0)) {
      return field;
    }
  }
  return "";
}

void check_columns(const std::vector<std::string>& columns) {
  for (const std::string_view required : required_columns) {
    if (std::ranges::count(columns, required) == 0) {
      reject("the header has no column {}, expected {}", required,
             fmt::join(required_columns, ", "));
    }
  }
  for (const std::string& column : columns) {
    if (is_read(column) && std::ranges::count(columns, column) > 1)
      reject("the header has column {} twice, expected it once", quote(column));
    if (column.empty() || is_read(column)) continue;
    if (const std::string_view field = field_meant_by(column); !field.empty())
      reject("the header has column {}, expected {} or a name that is unlike any field",
             quote(column), field);
  }
}

// Pandas writes 3.0 once a column has a gap, and a tuple as (3, 3).
std::string plain_value(std::string_view cell) {
  std::string value = lower_case(cell);
  if (value.size() > 2 && (value.starts_with('(') || value.starts_with('['))) {
    value = value.substr(1, value.size() - (value[value.size() - 2] == ',' ? 3 : 2));
    std::ranges::replace(value, ',', 'x');
  }
  std::erase(value, ' ');
  const std::size_t point = value.find_first_of(".,");
  const bool is_whole = point != std::string::npos && point > 0 &&
                        value.find_first_not_of('0', point + 1) == std::string::npos;
  return is_whole ? value.substr(0, point) : value;
}

Row read_row(const std::vector<std::string>& columns, const std::vector<std::string>& cells) {
  Row row;
  for (std::size_t index = 0; index < cells.size(); ++index) {
    if (cells[index].empty()) continue;
    // Pandas and R leave their first column, which numbers the rows, without a name.
    if (index >= columns.size() || (index > 0 && columns[index].empty())) {
      reject("cell {} holds {}, expected nothing where the header names no column", index + 1,
             quote(cells[index]));
    }
    if (!is_read(columns[index])) continue;
    const bool is_label = columns[index] == "name" || columns[index] == "family";
    row[columns[index]] = is_label ? cells[index] : plain_value(cells[index]);
  }
  const auto missing = columns.begin() + std::min(std::ssize(cells), std::ssize(columns));
  if (!row.empty() && std::any_of(missing, columns.end(), is_read))
    reject("the row has {} cells, expected {} like the header", cells.size(), columns.size());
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
    const std::size_t number = line->number;
    at_line(number, [&] {
      std::vector<std::string> cells(1);
      for (bool is_open = false; (is_open = add_cells(line->text, separator, is_open, cells));) {
        if (++line == lines.end()) reject("a cell starts with a quote, expected one at its end");
      }
      Row row = read_row(columns, cells);
      if (!row.empty()) records.push_back(record_from(number, std::move(row)));
    });
  }
  return records;
}

}  // namespace faltung
