#include "terminal.hpp"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <limits>

namespace faltung::cli {
namespace {

constexpr std::size_t least_columns = 40;
constexpr std::size_t indent = 6;

// After a space or else a comma, and never inside a character.
std::size_t place_to_break(std::string_view line, std::size_t room) {
  for (const char mark : {' ', ','}) {
    const std::size_t at = line.rfind(mark, room - 1);
    if (at != std::string_view::npos && at >= room / 3) return at + 1;
  }
  std::size_t at = room;
  while (at > room - 3 && (static_cast<unsigned char>(line[at]) & 0xc0U) == 0x80U) --at;
  return at;
}

void print_line(std::string_view line) {
  for (std::size_t margin = 0;; margin = indent) {
    const std::size_t room = output_columns() - margin;
    const std::size_t end = line.size() <= room ? line.size() : place_to_break(line, room);
    const std::string_view part = line.substr(0, end);
    fmt::print("{:{}}{}\n", "", margin, part.substr(0, part.find_last_not_of(' ') + 1));
    line.remove_prefix(std::min(line.find_first_not_of(' ', end), line.size()));
    if (line.empty()) return;
  }
}

}  // namespace

std::size_t output_columns() {
  const char* text = std::getenv("COLUMNS");
  winsize window{};
  std::size_t columns = text == nullptr ? 0 : std::strtoul(text, nullptr, 10);
  if (columns == 0 && ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0)
    columns = window.ws_col > 0 ? window.ws_col : 80;
  return columns == 0 ? std::numeric_limits<std::size_t>::max() : std::max(columns, least_columns);
}

void print_lines(std::string_view text) {
  for (std::size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n')) {
    print_line(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  print_line(text);
}

}  // namespace faltung::cli
