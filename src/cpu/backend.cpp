#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <new>

#include "cpu/cpu.hpp"
#include "cpu/kernels/gemm.hpp"
#include "cpu/run_queue.hpp"
#include "problem/text.hpp"
#include "runtime/host_memory.hpp"
#include "runtime/threads.hpp"

namespace faltung::cpu {
namespace {

constexpr std::align_val_t alignment{Backend::allocation_alignment};

std::string processor_name() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    if (line.starts_with("model name")) return std::string(trim(split(line, ':').back()));
  }
  return "CPU";
}

class CpuBackend final : public Backend {
 public:
  Device device() const override { return Device::cpu(); }

  DeviceInfo info() const override {
    return {Device::cpu(),
            name_,
            physical_memory(),
            {{"threads", std::to_string(threads())}, {"simd", gemm_kernel().target}}};
  }

  std::string fingerprint() const override {
    return fmt::format("{}; {} threads; {}", name_, threads(), gemm_kernel().target);
  }
  int threads() const override { return team_size(); }
  MemoryStatus memory_status() const override { return {available_memory(), physical_memory()}; }
  double bytes_per_second() const override { return 2e10 * threads(); }
  double flops_per_second() const override { return 2e12 * threads(); }

  // Between the layers of a model a CPU's tensors do stay in its cache.
  std::size_t cache_bytes_to_defeat() const override { return 0; }

  // A run then takes about 10 ms. The check goes over the tensors on one thread.
  std::optional<WorkSize> largest_deferred_race() const override {
    return WorkSize{5e8 * threads(), 2e7};
  }

  void* allocate(std::size_t bytes, Stream /*stream*/) override {
    expect_room_on_host(bytes);
    void* memory = operator new(bytes, alignment, std::nothrow);
    if (memory == nullptr)
      throw OutOfMemory(fmt::format("cannot allocate {} bytes on the host", bytes));
    return memory;
  }
  void release(void* memory) noexcept override { operator delete(memory, alignment); }

  void copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  void queue_copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) override {
    constexpr std::size_t piece = 1U << 17U;
#pragma omp parallel for schedule(static) num_threads(threads()) if (bytes > piece)
    for (std::size_t first = 0; first < bytes; first += piece) {
      std::memcpy(static_cast<std::byte*>(to) + first, static_cast<const std::byte*>(from) + first,
                  std::min(piece, bytes - first));
    }
  }

  Stream own_stream() override { return {}; }
  void synchronize(Stream /*stream*/) override {}
  void synchronize_all() noexcept override {}
  std::uintptr_t queue_identity(Stream /*stream*/) const override { return 0; }

  Replay record(const Work& work) override {
    return [this, work, waits = RunQueueClock()]() mutable {
      waits.lap();
      const double seconds = time(work);
      return Sample{seconds, std::min(seconds, waits.lap())};
    };
  }
  Stopwatch run_timed(const Work& work, Stream /*stream*/) override {
    return [seconds = time(work)](bool) { return seconds; };
  }

 private:
  double time(const Work& work) const {
    const double start = now();
    work({});
    return now() - start;
  }

  std::string name_ = processor_name();
};

}  // namespace

std::unique_ptr<Backend> make_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace faltung::cpu
