// What a cached call costs the host beyond its launches, in time and in allocations. It fails if
// the engine adds an allocation. See docs/performance.md.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "engine/engine_context.hpp"
#include "faltung/faltung.hpp"
#include "runtime/memory.hpp"

namespace {
thread_local std::int64_t allocations = 0;
}  // namespace

// Counts the allocations of the driver, cuDNN and OpenMP too.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {
void* __libc_malloc(std::size_t bytes);
void* __libc_calloc(std::size_t count, std::size_t bytes);
void* __libc_realloc(void* block, std::size_t bytes);
void* __libc_memalign(std::size_t alignment, std::size_t bytes);
void* malloc(std::size_t bytes) noexcept { return ++allocations, __libc_malloc(bytes); }
void* calloc(std::size_t count, std::size_t bytes) noexcept {
  return ++allocations, __libc_calloc(count, bytes);
}
void* realloc(void* block, std::size_t bytes) noexcept {
  return ++allocations, __libc_realloc(block, bytes);
}
void* memalign(std::size_t alignment, std::size_t bytes) noexcept {
  return ++allocations, __libc_memalign(alignment, bytes);
}
void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  return memalign(alignment, bytes);
}
int posix_memalign(void** block, std::size_t alignment, std::size_t bytes) noexcept {
  *block = memalign(alignment, bytes);
  return *block == nullptr ? ENOMEM : 0;
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

namespace faltung::bench {
namespace {

// Few enough that no launch waits for room in the queue.
constexpr int calls_per_round = 100;
constexpr int rounds = 101;

struct Cost {
  std::vector<double> seconds;
  std::vector<std::int64_t> allocations;

  template <class Number>
  static double median_per_call(std::vector<Number> totals) {
    std::ranges::sort(totals);
    return static_cast<double>(totals[totals.size() / 2]) / calls_per_round;
  }
  double microseconds() const { return median_per_call(seconds) * 1e6; }
  double allocations_per_call() const { return median_per_call(allocations); }
};

// The bare launch, Plan::run and Engine::forward take turns.
bool measure(cuda::OpenDevice& bare, const std::string& algorithm, const Problem& problem) {
  Backend& backend = *bare.backend;
  const Device device = backend.device();
  const Stream stream = backend.own_stream();
  Selection pinned{.mode = Select::heuristic, .strict = true};
  pinned.pins.forward = algorithm;
  Engine engine = Engine({.store = {.folder = ""}}).with(pinned);
  const Plan plan = engine.plan(problem, device);
  const Algorithm& owner = **std::ranges::find(bare.registry, algorithm, &Algorithm::name);
  const std::optional<Config> config = owner.find_config(problem, plan.candidate().config);
  if (!config) throw Error("the pick has no config");
  const ExecutablePtr launch = owner.plan(problem, *config, {});
  const Memory scratch(backend, launch->workspace_bytes());
  const auto zeros = [&](const TensorDesc& desc) {
    Buffer buffer = engine.allocate(desc.element_count() * size_of(desc.dtype), device);
    buffer.upload(std::vector<std::byte>(buffer.size()).data());
    return buffer;
  };
  const Buffer x = zeros(problem.x());
  const Buffer w = zeros(problem.w());
  const Buffer y = zeros(problem.y());
  const Tensors tensors{.x = x.data(), .w = w.data(), .out = y.data()};
  const std::array<std::function<void()>, 3> ways{
      [&] { launch->run(tensors, scratch.data(), stream); }, [&] { plan.run(tensors, stream); },
      [&] {
        engine.forward({x.data(), problem.x(), device}, {w.data(), problem.w(), device},
                       {y.data(), problem.y(), device}, problem.options(), stream);
      }};
  std::array<Cost, 3> costs;
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t way = 0; way < ways.size(); ++way) {
      const std::int64_t before = allocations;
      const double start = backend.now();
      for (int call = 0; call < calls_per_round; ++call) ways[way]();
      const double seconds = backend.now() - start;
      costs[way].allocations.push_back(allocations - before);
      costs[way].seconds.push_back(seconds);
      backend.synchronize(stream);
    }
  }
  const auto& [launched, planned, called] = costs;
  fmt::print(
      "{:<6} {:<14} launch {:5.2f} us, {} allocations; Plan::run {:+.2f} us, {:+}; Engine::forward "
      "{:+.2f} us, {:+}\n",
      to_string(device), algorithm, launched.microseconds(), launched.allocations_per_call(),
      planned.microseconds() - launched.microseconds(),
      planned.allocations_per_call() - launched.allocations_per_call(),
      called.microseconds() - launched.microseconds(),
      called.allocations_per_call() - launched.allocations_per_call());
  return std::max(planned.allocations_per_call(), called.allocations_per_call()) <=
         launched.allocations_per_call();
}

bool measure_all() {
  EngineContext engine_context({.store = {.folder = ""}});
  cuda::OpenDevice host{cpu::make_backend(), cpu::make_registry()};
  bool passed = measure(host, "fft", Problem::parse("x=1x2x8 w=2x2x7"));
  passed &= measure(host, "winograd", Problem::parse("x=1x8x3x3 w=8x8x3x3"));
  for (const char* algorithm : {"implicit_gemm", "direct", "depthwise"}) {
    passed &= measure(host, algorithm, Problem::parse("x=1x2x3x3 w=2x1x3x3 groups=2"));
  }
  if (cuda::find_devices().devices.empty()) return passed;
  cuda::OpenDevice gpu = cuda::open_device(0, engine_context.store_cache);
  const std::string image = "x=2x64x14x14 pad=1 dtype=bf16 layout=nhwc ";
  passed &= measure(gpu, "depthwise", Problem::parse(image + "w=64x1x3x3 groups=64"));
  const Problem dense = Problem::parse(image + "w=64x64x3x3");
  if (Engine().supports(dense, Device::cuda(), "cudnn")) passed &= measure(gpu, "cudnn", dense);
  return passed;
}

}  // namespace
}  // namespace faltung::bench

int main() {
  try {
    return faltung::bench::measure_all() ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
