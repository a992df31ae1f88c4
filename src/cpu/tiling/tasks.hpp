// Runs tasks on OpenMP's threads, each with scratch memory of its own.
#pragma once

#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#include "cpu/kernels/loops.hpp"
#include "faltung/problem.hpp"
#include "problem/checked.hpp"
#include "runtime/threads.hpp"

namespace faltung::cpu {

/// A thread with too little work takes longer to wake than to finish.
inline int threads_for(const Problem& problem) {
  constexpr double least_flops_per_thread = 2e5;
  // With a pixel or two, reading the filter takes longer than the arithmetic.
  constexpr double flops_per_weight = 16;
  const double flops =
      std::max(problem.flops(), flops_per_weight * double(problem.w().element_count()));
  return static_cast<int>(std::clamp(flops / least_flops_per_thread, 1.0, double(team_size())));
}

/// Hands out parts of a buffer that does not exist yet, each aligned for any vector.
class Ledger {
 public:
  struct Entry {
    Index offset = 0;
    Index element_bytes = 0;

    Pointer in(void* buffer) const {
      return {static_cast<std::byte*>(buffer) + offset, element_bytes};
    }
  };

  Entry reserve(double elements, Index element_bytes) {
    const auto count = static_cast<Index>(std::min(std::ceil(elements), 0x1p62));
    const Index lines = ceil_div<Index>(checked_mul(count, element_bytes), line_bytes);
    const Entry entry{bytes_, element_bytes};
    bytes_ = checked_add(bytes_, checked_mul(lines, line_bytes));
    return entry;
  }
  Entry reserve_table(double entries) { return reserve(entries, sizeof(Offsets)); }

  Index bytes() const { return bytes_; }

 private:
  Index bytes_ = 0;
};

/// Tasks that no thread has taken yet.
struct alignas(line_bytes) TaskRange {
  Index next;
  Index end;
};

/// A thread looks at all of them before it ends.
inline constexpr int most_ranges = 16;

/// The workspace of a plan: what all threads share, and then each one's scratch memory.
struct Team {
  int threads = 1;
  Ledger shared = {};
  Ledger own = {};

  std::size_t workspace_bytes() const {
    return checked_add(shared.bytes(), checked_mul(own.bytes(), threads));
  }

  /// Calls `run(number, scratch)` for each task, and returns when all are done.
  template <class Run>
  void for_each_task(Index tasks, void* workspace, const Run& run) const {
    std::byte* const scratch = static_cast<std::byte*>(workspace) + shared.bytes();
    // The caller may have asked OpenMP for fewer threads since the plan was made.
    const int running = tasks == 1 ? 1 : std::min(threads, team_size());
    // OpenMP allocates for each team of one, even under an `if` clause.
    if (running == 1) {
      for (Index number = 0; number < tasks; ++number) run(number, scratch);
      return;
    }
    // Each thread starts on a range of its own, which is likely to be in its cache from the layer
    // before. Cores can differ in speed, so it then helps with the others.
    std::array<TaskRange, most_ranges> ranges;
    const int count = std::min(running, most_ranges);
    for (int at = 0; at < count; ++at) {
      ranges[at].next = tasks / count * at + tasks % count * at / count;
      ranges[at].end = tasks / count * (at + 1) + tasks % count * (at + 1) / count;
    }
    // GNU's OpenMP ends the threads that a smaller team leaves out, and starts them again later.
#pragma omp parallel num_threads(team_size())
    {
      const int thread = omp_get_thread_num();
      for (int turn = 0; turn < count && thread < running; ++turn) {
        TaskRange& range = ranges[(thread + turn) % count];
        const std::atomic_ref next(range.next);
        while (next.load(std::memory_order_relaxed) < range.end) {
          const Index number = next.fetch_add(1, std::memory_order_relaxed);
          if (number < range.end) run(number, scratch + thread * own.bytes());
        }
      }
    }
  }
};

}  // namespace faltung::cpu
