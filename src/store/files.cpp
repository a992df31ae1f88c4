#include "store/files.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>
#include <random>
#include <thread>
#include <utility>

#include "faltung/error.hpp"
#include "runtime/background.hpp"

namespace faltung {
namespace {

class File {
 public:
  File(const Path& path, int flags) : descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(); }

  int descriptor() const { return descriptor_; }
  /// A network file system reports a full disk only here.
  bool close() { return descriptor_ >= 0 && ::close(std::exchange(descriptor_, -1)) == 0; }

 private:
  int descriptor_;
};

// Going past the process's limit would kill it with a signal.
bool is_within_size_limit(std::size_t bytes) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur) return true;
  errno = EFBIG;
  return false;
}

bool write_new(const Path& path, std::string_view contents) {
  if (!is_within_size_limit(contents.size())) return false;
  File file(path, O_WRONLY | O_CREAT | O_EXCL);
  while (file.descriptor() >= 0 && !contents.empty()) {
    const ssize_t count = write(file.descriptor(), contents.data(), contents.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) contents.remove_prefix(count);
  }
  return file.close();
}

}  // namespace

std::optional<std::string> read_whole(const Path& path, std::uint64_t most_bytes) {
  // Without O_NONBLOCK, a pipe in the file's place would never open.
  const File file(path, O_RDONLY | O_NONBLOCK);
  struct stat status{};
  if (file.descriptor() < 0 || fstat(file.descriptor(), &status) != 0) return std::nullopt;
  if (!S_ISREG(status.st_mode) || std::cmp_greater(status.st_size, most_bytes)) {
    errno = S_ISDIR(status.st_mode) ? EISDIR : EINVAL;
    return std::nullopt;
  }
  std::string contents(status.st_size, '\0');
  for (std::size_t filled = 0; filled < contents.size();) {
    const ssize_t count = read(file.descriptor(), &contents[filled], contents.size() - filled);
    if (count < 0 && errno != EINTR) return std::nullopt;
    if (count == 0) contents.resize(filled);
    if (count > 0) filled += count;
  }
  return contents;
}

void write_whole(const Path& path, std::string_view contents) {
  // Process numbers alone repeat between the machines and containers that share a store.
  std::random_device random;
  const Path aside =
      path.parent_path() / fmt::format("{}{:08x}{:08x}", unfinished_prefix, random(), random());
  if (write_new(aside, contents) && rename(aside.c_str(), path.c_str()) == 0) return;
  const std::string reason = std::generic_category().message(errno);
  unlink(aside.c_str());
  throw Error(fmt::format("cannot write {}: {}", path.string(), reason));
}

std::shared_ptr<void> lock_file(const Path& path, std::chrono::duration<double> patience) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  const auto file = std::make_shared<File>(path, O_RDWR | O_CREAT | O_NONBLOCK | O_NOFOLLOW);
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (flock(file->descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK || std::chrono::steady_clock::now() > deadline) return nullptr;
    stop_background_if_asked();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return {file.get(), [file, path](File*) {
            unlink(path.c_str());
            // Closing would not do, since a forked child has the descriptor too.
            flock(file->descriptor(), LOCK_UN);
          }};
}

void mark_used(const Path& path) noexcept {
  constexpr std::time_t hour = 3600;
  struct stat status{};
  if (stat(path.c_str(), &status) == 0 && std::time(nullptr) - status.st_mtime > hour) {
    utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  }
}

}  // namespace faltung
