// Small pieces of text handling for the parsers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "faltung/tensor.hpp"

namespace faltung {

/// Refuses a text form or a line of a list that is far longer than any real one.
void check_line_length(std::string_view line);

std::string_view trim(std::string_view text);
std::string lower_case(std::string_view text);
/// Keeps empty pieces.
std::vector<std::string_view> split(std::string_view text, char separator);
std::vector<std::string_view> split_words(std::string_view text);

/// In quotes, shortened and with control bytes escaped, for an error message.
std::string quote(std::string_view text);

// Each reads all of `text`, and names `field` in its error.
std::int64_t parse_integer(std::string_view field, std::string_view text);
double parse_real(std::string_view field, std::string_view text);
Dims parse_dims(std::string_view field, std::string_view text);

}  // namespace faltung
