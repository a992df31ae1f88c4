#include "files.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "faltung/error.hpp"

namespace faltung::cli {

namespace fs = std::filesystem;

FilePtr open_input(const std::string& path) {
  FilePtr file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) throw InvalidArgument(fmt::format("cannot read {}: {}", path, std::strerror(errno)));
  return file;
}

std::string read_up_to(std::FILE* file, std::size_t bytes) {
  constexpr std::size_t piece = 1 << 20;
  std::string contents;
  while (contents.size() < bytes && std::feof(file) == 0 && std::ferror(file) == 0) {
    const std::size_t filled = contents.size();
    contents.resize(filled + std::min(piece, bytes - filled));
    contents.resize(filled + std::fread(&contents[filled], 1, contents.size() - filled, file));
  }
  if (std::ferror(file) != 0)
    throw InvalidArgument(fmt::format("cannot read it: {}", std::strerror(errno)));
  return contents;
}

void expect_writable(const std::string& path) {
  std::error_code ignored;
  const fs::path folder = fs::absolute(path, ignored).parent_path();
  if (fs::is_directory(path, ignored)) {
    errno = EISDIR;
  } else if (fs::exists(path, ignored) || access(folder.c_str(), W_OK | X_OK) == 0) {
    return;
  }
  throw Error(fmt::format("cannot write {}: {}", path, std::strerror(errno)));
}

void write_file(const std::string& path, std::initializer_list<std::string_view> parts) {
  std::error_code error;
  const fs::file_status existing = fs::status(path, error);
  // A pipe or a device has to be written to, not replaced, and a link has to stay a link.
  const bool in_place = fs::exists(existing) && !fs::is_regular_file(existing);
  const std::string target = fs::is_regular_file(existing) ? fs::canonical(path).string() : path;
  const std::string written = in_place ? path : fmt::format("{}.{}.partial", target, getpid());
  std::ofstream stream(written, std::ios::binary);
  for (const std::string_view part : parts) stream << part;
  stream.close();
  error = stream ? std::error_code() : std::error_code(errno, std::generic_category());
  if (!error && fs::is_regular_file(existing))
    fs::permissions(written, existing.permissions(), error);
  if (!error && !in_place) fs::rename(written, target, error);
  if (error) {
    const std::string reason = error.message();
    if (!in_place) fs::remove(written, error);
    throw Error(fmt::format("cannot write {}: {}", path, reason));
  }
}

}  // namespace faltung::cli
