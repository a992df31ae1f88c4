// A parallel loop for host work that may throw, which a bare OpenMP loop would turn into an abort.
#pragma once

#include <cstddef>
#include <exception>
#include <mutex>

#include "runtime/threads.hpp"

namespace faltung {

/// Runs every index, then rethrows one of the exceptions, if there were any.
template <class Body>
void for_each_in_parallel(std::size_t count, const Body& body) {
  std::exception_ptr failure;
  std::mutex mutex;
#pragma omp parallel for schedule(dynamic) num_threads(count > 1 ? team_size() : 1)
  for (std::size_t index = 0; index < count; ++index) {
    try {
      body(index);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace faltung
