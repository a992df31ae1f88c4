#include <fmt/core.h>
#include <omp.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <new>

#include "cpu/cpu.hpp"
#include "cpu/kernels/gemm.hpp"
#include "problem/text.hpp"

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

std::size_t physical_memory() {
  return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

class CpuBackend final : public Backend {
 public:
  Device device() const override { return Device::cpu(); }

  DeviceInfo info() const override {
    return {Device::cpu(),
            processor_name(),
            physical_memory(),
            {{"threads", std::to_string(omp_get_max_threads())}, {"simd", gemm_kernel().target}}};
  }

  // Between the layers of a model a CPU's tensors do stay in its cache.
  std::size_t cache_bytes_to_defeat() const override { return 0; }

  void* allocate(std::size_t bytes) override {
    // The kernel may promise more than there is, and then kill the process that touches it.
    void* memory = bytes > memory_bytes_ ? nullptr : operator new(bytes, alignment, std::nothrow);
    if (memory == nullptr) {
      throw OutOfMemory(
          fmt::format("cannot allocate {} bytes on a host with {}", bytes, memory_bytes_));
    }
    return memory;
  }
  void release(void* memory) noexcept override { operator delete(memory, alignment); }

  void upload(void* to, const void* host, std::size_t bytes) override { copy(to, host, bytes); }
  void download(void* host, const void* from, std::size_t bytes) override {
    copy(host, from, bytes);
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  Stream own_stream() override { return {}; }
  void synchronize(Stream /*stream*/) override {}
  std::uintptr_t queue_identity(Stream /*stream*/) const override { return 0; }

  Replay record(const Work& work) override {
    return [work] {
      const auto start = std::chrono::steady_clock::now();
      work({});
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
  }

 private:
  std::size_t memory_bytes_ = physical_memory();
};

}  // namespace

std::unique_ptr<Backend> make_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace faltung::cpu
