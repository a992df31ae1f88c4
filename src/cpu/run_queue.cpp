#include "cpu/run_queue.hpp"

#include <fmt/core.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace faltung::cpu {

RunQueueClock::RunQueueClock() {
  if (omp_get_max_threads() > omp_get_num_procs()) return;
  threads_.resize(omp_get_max_threads(), gettid());
  waits_.resize(threads_.size());
#pragma omp parallel
  threads_[omp_get_thread_num()] = gettid();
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
