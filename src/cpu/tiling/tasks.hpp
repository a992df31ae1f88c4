// Runs tasks on OpenMP's threads, each with scratch memory of its own.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cmath>

#include "cpu/kernels/loops.hpp"
#include "faltung/problem.hpp"
#include "problem/checked.hpp"
#include "runtime/threads.hpp"

namespace faltung::cpu {

/// A thread with too little work takes longer to wake than to finish.
inline int threads_for(const Problem& problem) {
  constexpr double least_flops_per_thread = 2e5;
  return static_cast<int>(
      std::clamp(problem.flops() / least_flops_per_thread, 1.0, double(team_size())));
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
    // Neighbouring tasks share memory, so they go together, but cores can differ in speed.
    const Index chunk = std::max<Index>(1, tasks / 8 / running);
#pragma omp parallel for schedule(dynamic, chunk) num_threads(running)
    for (Index number = 0; number < tasks; ++number) {
      run(number, scratch + omp_get_thread_num() * own.bytes());
    }
  }
};

}  // namespace faltung::cpu
