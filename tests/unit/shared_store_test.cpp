// Many processes on one store, some of which die in the middle of a write.
#include <fmt/core.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>

#include "faltung/store.hpp"
#include "store/store_cache.hpp"
#include "support/scratch_folder.hpp"

namespace faltung::test {
namespace {

constexpr int writers = 16;
constexpr int records_of_a_survivor = 40;

struct Progress {
  std::array<std::atomic<int>, writers> finished;
};

KernelKey key_of(int writer, int number) {
  return {"compiler", std::to_string(writer), std::to_string(number)};
}

std::string binary_of(int writer, int number) {
  return std::string(500, static_cast<char>(writer)) + std::to_string(number);
}

bool is_victim(int writer) { return writer % 2 == 1; }

// Each also rewrites and reads one record that all of them share. A victim goes on until it dies.
[[noreturn]] void write_records(const StoreSettings& settings, int writer, Progress& progress) {
  alarm(120);
  Telemetry telemetry;
  StoreCache store_cache(settings, telemetry);
  for (int number = 0; is_victim(writer) || number < records_of_a_survivor; ++number) {
    store_cache.keep(key_of(writer, number), binary_of(writer, number));
    progress.finished[writer] = number + 1;
    store_cache.keep(key_of(-1, 0), binary_of(writer, 0));
    if (!store_cache.find(key_of(-1, 0))) _exit(1);
  }
  _exit(0);
}

bool has_unfinished_file_open(pid_t process) {
  bool found = false;
  for_each_entry(fmt::format("/proc/{}/fd", process), [&](const auto& entry) {
    std::error_code ignored;
    found |= read_symlink(entry.path(), ignored).filename().string().starts_with(unfinished_prefix);
  });
  return found;
}

// Stops it again and again, until it is caught with a file half written.
bool kill_if_writing(pid_t process) {
  int status = 0;
  kill(process, SIGSTOP);
  waitpid(process, &status, WUNTRACED);
  if (!WIFSTOPPED(status)) return true;
  const bool is_writing = has_unfinished_file_open(process);
  kill(process, is_writing ? SIGKILL : SIGCONT);
  if (is_writing) waitpid(process, nullptr, 0);
  return is_writing;
}

TEST(SharedStore, LosesNoFinishedRecordAndLeavesNoneUnreadable) {
  const ScratchFolder folder;
  const StoreSettings settings{.folder = folder.path()};
  void* shared =
      mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(shared, MAP_FAILED);
  Progress& progress = *new (shared) Progress();
  std::array<pid_t, writers> processes{};
  for (int writer = 0; writer < writers; ++writer) {
    processes[writer] = fork();
    ASSERT_GE(processes[writer], 0);
    if (processes[writer] == 0) write_records(settings, writer, progress);
  }
  std::vector<int> victims;
  for (int writer = 1; writer < writers; writer += 2) victims.push_back(writer);
  while (!victims.empty()) {
    std::erase_if(victims, [&](int writer) { return kill_if_writing(processes[writer]); });
    usleep(200);
  }
  for (int writer = 0; writer < writers; writer += 2) {
    int status = -1;
    waitpid(processes[writer], &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(progress.finished[writer], records_of_a_survivor);
  }

  EXPECT_EQ(
      std::ranges::count(StoreTier(folder.path()).items(), true, &StoreTier::Item::is_unfinished),
      writers / 2);
  Telemetry telemetry;
  StoreCache store_cache(settings, telemetry);
  for (int writer = 0; writer < writers; ++writer) {
    for (int number = 0; number < progress.finished[writer]; ++number) {
      ASSERT_TRUE(store_cache.find(key_of(writer, number)) == binary_of(writer, number));
    }
  }
  for (const StoredRecord& record : Store(settings).list()) {
    EXPECT_EQ(record.kind, StoredRecord::Kind::kernel) << record.path << ": " << record.subject;
  }
  munmap(shared, sizeof(Progress));
}

}  // namespace
}  // namespace faltung::test
