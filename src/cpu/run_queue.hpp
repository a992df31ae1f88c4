// How long OpenMP's threads have been ready to run while other work had their cores.
#pragma once

#include <sys/types.h>

#include <vector>

namespace faltung::cpu {

class RunQueueClock {
 public:
  /// For the team of the calling thread.
  RunQueueClock();

  /// The longest wait of one thread, in seconds, since the last call. It is 0 where Linux does not
  /// tell, and for a team with more threads than cores, which waits for itself.
  double lap();

 private:
  std::vector<pid_t> threads_;
  std::vector<double> waits_;
};

}  // namespace faltung::cpu
