// A progress bar on standard error, drawn only when that is a terminal.
#pragma once

#include <cstddef>
#include <string_view>

namespace faltung::cli {

class Progress {
 public:
  explicit Progress(std::size_t total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { erase(); }

  /// Shows that the next step has begun.
  void begin(std::string_view label);
  /// Frees the line, for a result.
  void erase() const noexcept;

 private:
  std::size_t total_;
  std::size_t begun_ = 0;
  bool visible_;
};

}  // namespace faltung::cli
