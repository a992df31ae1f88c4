#include <unistd.h>

#include <algorithm>

#include "algorithm/rewrites/rewrites.hpp"
#include "cpu/algorithms/algorithms.hpp"
#include "cpu/cpu.hpp"
#include "cpu/streaming/streaming.hpp"

namespace faltung::cpu {

double task_cache_bytes() {
  constexpr double kibibyte = 1024;
  const auto level_two = static_cast<double>(sysconf(_SC_LEVEL2_CACHE_SIZE));
  return std::clamp(level_two / 2, 256 * kibibyte, 768 * kibibyte);
}

Registry make_registry(double cache_bytes) {
  constexpr double moved_bytes_per_second = 2e10;
  Registry registry;
  registry.push_back(make_implicit_gemm());
  registry.push_back(make_direct(cache_bytes));
  registry.push_back(make_indirect());
  registry.push_back(make_depthwise(cache_bytes));
  registry.push_back(make_winograd(cache_bytes));
  registry.push_back(make_fft(cache_bytes));
  registry.push_back(make_whole_fft(cache_bytes));
  registry.push_back(make_channel_sums());
  registry.push_back(make_simple());
  registry.push_back(make_fold());
  registry.push_back(make_partition());
  registry.push_back(make_overlap_add());
  registry.push_back(make_split_bias());
  add_split_forms(registry,
                  {plan_streaming, moved_bytes_per_second, version_with({"cpu/streaming/"})});
  return registry;
}

StreamingPass plan_streaming(const StreamingOp& op) {
  return std::visit([](const auto& one) { return plan_pass(one); }, op);
}

}  // namespace faltung::cpu
