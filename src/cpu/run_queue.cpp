#include "cpu/run_queue.hpp"

#include <fmt/core.h>
#include <omp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "runtime/threads.hpp"

namespace faltung::cpu {
namespace {

// glibc has a function for it only from 2.30 on.
pid_t thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

}  // namespace

RunQueueClock::RunQueueClock() {
  const int team = team_size();
  if (team > usable_cores()) return;
  threads_.resize(team, thread_id());
  waits_.resize(threads_.size());
#pragma omp parallel num_threads(team)
  threads_[omp_get_thread_num()] = thread_id();
}

double RunQueueClock::lap() {
  double longest = 0;
  for (std::size_t at = 0; at < threads_.size(); ++at) {
    double running = 0;
    double waiting = 0;
    std::ifstream(fmt::format("/proc/self/task/{}/schedstat", threads_[at])) >> running >> waiting;
    longest = std::max(longest, waiting - waits_[at]);
    waits_[at] = waiting;
  }
  return longest * 1e-9;
}

}  // namespace faltung::cpu
