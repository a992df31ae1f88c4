// How many threads may work on the host. Every OpenMP region of the library takes its size from
// here.
#pragma once

#include <filesystem>

namespace faltung {

/// What OpenMP offers the calling thread now, within the cgroup's quota. That is 1 inside a
/// parallel region, unless those nest.
int team_size();

/// Has OpenMP offer the calling thread that many, for as long as it lives.
class TeamSizeScope {
 public:
  explicit TeamSizeScope(int threads);
  TeamSizeScope(const TeamSizeScope&) = delete;
  TeamSizeScope& operator=(const TeamSizeScope&) = delete;
  ~TeamSizeScope();

 private:
  int outer_;
};

/// The cores that this process can keep busy, whatever OpenMP is set to.
int usable_cores();

/// In cores, rounded up. Tests give another root.
int cpu_quota(const std::filesystem::path& root = "/");

}  // namespace faltung
