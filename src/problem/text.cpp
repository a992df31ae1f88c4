#include "problem/text.hpp"

#include <algorithm>
#include <charconv>

#include "problem/checked.hpp"

namespace faltung {
namespace {

constexpr std::string_view blanks = " \t\r\n\v\f";

template <class Number>
bool read_number(std::string_view text, Number& number) {
  const char* const first = text.data();
  const char* const last = first + text.size();
  const auto [stop, error] = std::from_chars(first, last, number);
  return error == std::errc() && stop == last;
}

}  // namespace

void check_line_length(std::string_view line) {
  constexpr std::size_t most = std::size_t{1} << 20U;
  if (line.size() > most)
    reject("{} has {} bytes, expected at most {}", quote(line), line.size(), most);
}

std::string_view trim(std::string_view text) {
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& letter : lowered) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lowered;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t stop = std::min(text.find(separator, start), text.size());
    pieces.push_back(text.substr(start, stop - start));
    start = stop + 1;
  }
  return pieces;
}

std::vector<std::string_view> split_words(std::string_view text) {
  std::vector<std::string_view> words;
  for (std::size_t start = text.find_first_not_of(blanks); start != std::string_view::npos;) {
    const std::size_t stop = std::min(text.find_first_of(blanks, start), text.size());
    words.push_back(text.substr(start, stop - start));
    start = text.find_first_not_of(blanks, stop);
  }
  return words;
}

std::string quote(std::string_view text) {
  constexpr std::size_t longest = 60;
  std::string quoted = "'";
  for (const char letter : text.substr(0, longest)) {
    const auto byte = static_cast<unsigned char>(letter);
    quoted += byte < 0x20 || byte >= 0x7f ? fmt::format("\\x{:02x}", byte) : std::string(1, letter);
  }
  return quoted + (text.size() > longest ? "...'" : "'");
}

std::int64_t parse_integer(std::string_view field, std::string_view text) {
  std::int64_t value = 0;
  if (!read_number(text, value)) reject("{} is {}, expected a 64-bit integer", field, quote(text));
  return value;
}

double parse_real(std::string_view field, std::string_view text) {
  double value = 0;
  if (!read_number(text, value)) reject("{} is {}, expected a number", field, quote(text));
  return value;
}

Dims parse_dims(std::string_view field, std::string_view text) {
  Dims dims;
  for (const std::string_view piece : split(text, 'x')) {
    std::int64_t value = 0;
    if (!read_number(piece, value) || dims.size() == Dims::capacity) {
      reject("{} is {}, expected up to {} integers joined by x, such as 3x3", field, quote(text),
             Dims::capacity);
    }
    dims.push_back(value);
  }
  return dims;
}

}  // namespace faltung
