#include "runtime/threads.hpp"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>

#include "runtime/cgroups.hpp"

namespace faltung {
namespace {

// GNU's OpenMP keeps a pool for each thread that has led a team, and in a forked child waits for
// that pool for ever. So the pool is ended before a fork, and each side starts a new one.
thread_local bool has_ended_pool = false;
thread_local bool has_dead_pool = false;

// A framework may have loaded an OpenMP that is too old to have it.
int (*find_pause())(int kind) {
  Dl_info openmp{};
  if (dladdr(reinterpret_cast<void*>(&omp_get_max_threads), &openmp) == 0) return nullptr;
  void* const library = dlopen(openmp.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<int (*)(int)>(dlsym(library, "omp_pause_resource_all"));
}

int (*const pause_openmp)(int kind) = find_pause();

void end_pool() {
  constexpr int soft = 1;
  has_ended_pool = !has_dead_pool && pause_openmp != nullptr && pause_openmp(soft) == 0;
}

[[maybe_unused]] const int watches_forks =
    pthread_atfork(end_pool, nullptr, [] { has_dead_pool = !has_ended_pool; });

int own_quota() {
  static const int cores = cpu_quota();
  return cores;
}

}  // namespace

int team_size() {
  if (has_dead_pool || omp_get_active_level() >= omp_get_max_active_levels()) return 1;
  // Older runtimes allow any depth, and have a switch apart from that.
  if (omp_in_parallel() != 0 && omp_get_max_active_levels() > 255) return 1;
  return std::min({omp_get_max_threads(), omp_get_thread_limit(), own_quota()});
}

TeamSizeScope::TeamSizeScope(int threads) : outer_(omp_get_max_threads()) {
  omp_set_num_threads(threads);
}

TeamSizeScope::~TeamSizeScope() { omp_set_num_threads(outer_); }

int usable_cores() { return std::min(omp_get_num_procs(), own_quota()); }

int cpu_quota(const std::filesystem::path& root) {
  double cores = std::numeric_limits<int>::max();
  for (const std::filesystem::path& group : control_groups(root, "cpu")) {
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      std::ifstream(group / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cores = std::min(cores, std::ceil(quota / period));
  }
  return static_cast<int>(cores);
}

}  // namespace faltung
