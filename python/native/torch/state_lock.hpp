// Guards all that our kernels and our allocator share between threads.
#pragma once

#include <pthread.h>

#include <mutex>

namespace faltung::python {

/// It is held briefly, and never while Python or the engine runs. There is just one, so that a fork
/// can wait until no other thread holds it.
inline constinit std::mutex state_mutex;
inline const int forks_wait_for_state = pthread_atfork(
    [] { state_mutex.lock(); }, [] { state_mutex.unlock(); }, [] { state_mutex.unlock(); });

}  // namespace faltung::python
