#include "progress.hpp"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <string>

namespace faltung::cli {

Progress::Progress(std::size_t total) : total_(total), visible_(isatty(STDERR_FILENO) != 0) {}

void Progress::begin(std::string_view label) {
  constexpr std::size_t bar_width = 24;
  const std::size_t done = begun_++;
  if (!visible_) return;
  winsize window{};
  const bool knows_width = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  const std::string line =
      fmt::format("[{:<{}}] {}/{} {}", std::string(bar_width * done / total_, '#'), bar_width,
                  begun_, total_, label);
  erase();
  // A line that wraps could not be erased.
  std::fputs(line.substr(0, (knows_width ? window.ws_col : 80) - 1).c_str(), stderr);
}

void Progress::erase() const noexcept {
  if (visible_) std::fputs("\r\x1b[K", stderr);
}

}  // namespace faltung::cli
