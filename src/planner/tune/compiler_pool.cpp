#include "planner/tune/compiler_pool.hpp"

#include <algorithm>
#include <atomic>
#include <optional>
#include <system_error>
#include <thread>
#include <unordered_set>

#include "runtime/threads.hpp"

namespace faltung {
namespace {

// NVRTC parses under a global lock, which more threads would only wait for.
constexpr std::size_t most_compilers = 16;

}  // namespace

void compile_all(const DeviceContext& context, std::vector<Compilation> compilations) {
  std::unordered_set<std::string> seen;
  std::erase_if(compilations,
                [&](const Compilation& one) { return !seen.insert(one.kernel).second; });
  std::atomic<std::size_t> next = 0;
  const auto compile_next = [&] {
    const std::size_t index = next++;
    if (index >= compilations.size()) return false;
    try {
      compilations[index].run();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
    return true;
  };
  // Not OpenMP's team, which launchers such as torchrun cut to one thread.
  const std::size_t threads =
      std::min({compilations.size(), most_compilers, static_cast<std::size_t>(usable_cores())});
  const std::stop_token* const stop = background_stop();
  const CoreLease own_core = stop != nullptr && threads > 0 ? wait_for_core(*stop) : nullptr;
  const auto help = [&](const CoreLease& core) {
    std::optional<BackgroundScope> scope;
    if (core) scope.emplace(*stop);
    while (compile_next()) {
    }
  };
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < threads) {
      CoreLease core = stop != nullptr ? take_idle_core() : nullptr;
      if (stop != nullptr && !core) break;
      helpers.emplace_back(help, std::move(core));
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
  }
  try {
    while (compile_next()) context.stop_if_asked();
  } catch (...) {
    next = compilations.size();
    throw;
  }
}

}  // namespace faltung
