// Text on standard output that fits the terminal. A file or a pipe gets whole lines.
#pragma once

#include <cstddef>
#include <string_view>

namespace faltung::cli {

/// COLUMNS, or the terminal's width, or else as good as endless.
std::size_t output_columns();

/// Adds a line end. What does not fit goes on in further lines, indented.
void print_lines(std::string_view text);

}  // namespace faltung::cli
