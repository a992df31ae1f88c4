#include "runtime/fork.hpp"

#include <pthread.h>

namespace faltung {
namespace {

constinit std::atomic<std::uint64_t> forks = 0;

[[maybe_unused]] const int counts_forks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

std::uint64_t fork_generation() noexcept { return forks.load(std::memory_order_relaxed); }

}  // namespace faltung
