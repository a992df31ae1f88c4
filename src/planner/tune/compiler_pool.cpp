#include "planner/tune/compiler_pool.hpp"

#include <algorithm>
#include <atomic>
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
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < threads) {
      helpers.emplace_back([&] {
        while (compile_next()) {
        }
      });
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
