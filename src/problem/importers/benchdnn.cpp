// The convolution descriptors of oneDNN's benchdnn, such as mb8ic3oc64ih224kh7sh2ph3n"stem".
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "problem/importers/importers.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

constexpr std::string_view digits = "0123456789";
// Keeps every product of two values inside 64 bits.
constexpr std::int64_t most_value = (std::int64_t{1} << 31) - 1;

using Values = std::map<std::string, std::int64_t, std::less<>>;

struct Axis {
  std::int64_t in;
  std::int64_t taps;
  std::int64_t out;
  std::int64_t stride;
  std::int64_t gaps;  // Between taps: one less than the dilation.
  std::optional<std::int64_t> pad;

  bool in_use() const { return in + taps + out + gaps > 0 || stride != 1 || pad.value_or(0) > 0; }
};

bool is_key(std::string_view key) {
  if (key == "g" || key == "mb" || key == "ic" || key == "oc") return true;
  return key.size() == 2 && std::string_view("ikospd").find(key[0]) != std::string_view::npos &&
         std::string_view("dhw").find(key[1]) != std::string_view::npos;
}

std::int64_t value_or(const Values& values, std::string_view key, std::int64_t fallback) {
  const auto found = values.find(key);
  return found == values.end() ? fallback : found->second;
}

// Reads keys and numbers up to the name, which it leaves in `rest`.
Values read_values(std::string_view& rest) {
  Values values;
  while (!rest.empty() && rest.front() != 'n') {
    const std::string_view key = rest.substr(0, rest.find_first_of(digits));
    if (!is_key(key) || key.size() == rest.size()) {
      reject("got {}, expected a benchdnn key and its number, such as ih56", quote(rest));
    }
    rest.remove_prefix(key.size());
    const std::string_view number = rest.substr(0, rest.find_first_not_of(digits));
    const std::int64_t value = parse_integer(key, number);
    if (value > most_value) reject("{} is {}, expected at most {}", key, value, most_value);
    values[std::string(key)] = value;
    rest.remove_prefix(number.size());
    if (rest.starts_with('_')) rest.remove_prefix(1);
  }
  return values;
}

std::vector<Axis> axes_of(const Values& values) {
  const auto axis = [&](char name) {
    const auto get = [&](char key, int fallback) {
      return value_or(values, std::string{key, name}, fallback);
    };
    return Axis{get('i', 0), get('k', 0),
                get('o', 0), get('s', 1),
                get('d', 0), get('p', -1) < 0 ? std::nullopt : std::optional(get('p', 0))};
  };
  const Axis d = axis('d');
  const Axis h = axis('h');
  const Axis w = axis('w');
  if (d.in_use() && h.in_use() != w.in_use()) {
    reject("the descriptor has a depth and one of height and width, expected both or neither");
  }
  if (d.in_use()) return h.in_use() ? std::vector{d, h, w} : std::vector{d, d, d};
  if (h.in_use()) return {h, w.in_use() ? w : h};
  if (!w.in_use()) reject("the descriptor has no spatial axis, expected keys such as ih and kh");
  return {w};
}

// A descriptor gives the padding before and the output size; the padding after follows from them.
std::string padding_of(const Axis& axis) {
  if (axis.in == 0 || axis.taps == 0 || axis.stride == 0) {
    reject("an axis has size {}, kernel {} and stride {}, expected all above 0", axis.in, axis.taps,
           axis.stride);
  }
  const std::int64_t span = (axis.taps - 1) * (axis.gaps + 1) + 1;
  const std::int64_t out =
      axis.out > 0 ? axis.out : (axis.in + 2 * axis.pad.value_or(0) - span) / axis.stride + 1;
  if (out < 1) reject("an axis has {} outputs, expected at least 1", out);
  const std::int64_t total = checked_add(checked_mul(out - 1, axis.stride), span - axis.in);
  const std::int64_t before = axis.pad.value_or(axis.out > 0 ? total / 2 : 0);
  const std::int64_t after = total - before;
  return fmt::format("{}:{}", before, after < 0 && after > -axis.stride ? 0 : after);
}

LayerRecord record_from(std::size_t line, std::string_view descriptor) {
  const Values values = read_values(descriptor);
  const std::int64_t groups = value_or(values, "g", 1);
  const std::int64_t in_channels = value_or(values, "ic", 0);
  const std::int64_t out_channels = value_or(values, "oc", 0);
  if (groups == 0 || in_channels == 0 || out_channels == 0) {
    reject("g is {}, ic {} and oc {}, expected all above 0", groups, in_channels, out_channels);
  }
  Dims x{value_or(values, "mb", 2), in_channels};
  Dims w{out_channels, in_channels / groups};
  Dims stride;
  Dims dilation;
  std::vector<std::string> padding;
  for (const Axis& axis : axes_of(values)) {
    x.push_back(axis.in);
    w.push_back(axis.taps);
    stride.push_back(axis.stride);
    dilation.push_back(axis.gaps + 1);
    padding.push_back(padding_of(axis));
  }
  LayerRecord record{line, std::string(descriptor.substr(descriptor.empty() ? 0 : 1))};
  std::erase(record.name, '"');
  record.fields.values = {{"x", to_string(x)},
                          {"w", to_string(w)},
                          {"stride", to_string(stride)},
                          {"dilation", to_string(dilation)},
                          {"pad", fmt::format("{}", fmt::join(padding, "x"))},
                          {"groups", std::to_string(groups)}};
  return record;
}

}  // namespace

bool starts_like_benchdnn(std::string_view line) {
  line = trim(line);
  const std::size_t number = line.find_first_of(digits);
  return line.starts_with("--") ||
         (number != std::string_view::npos && is_key(line.substr(0, number)));
}

std::vector<LayerRecord> read_benchdnn(const std::vector<SourceLine>& lines) {
  std::vector<LayerRecord> records;
  std::string token;
  for (const SourceLine& line : lines) {
    for (const std::string_view word : split_words(line.text)) {
      if (word.starts_with('#')) break;
      token += word;
      if (token.ends_with('\\')) {
        token.pop_back();
        continue;
      }
      // Options steer benchdnn itself and say nothing about shapes.
      if (!token.starts_with("--")) {
        records.push_back(at_line(line.number, [&] { return record_from(line.number, token); }));
        check_layer_count(records.size(), line.number);
      }
      token.clear();
    }
  }
  if (!token.empty()) {
    reject("line {}: {} ends in a backslash, expected the rest of it", lines.back().number,
           quote(token));
  }
  return records;
}

}  // namespace faltung
