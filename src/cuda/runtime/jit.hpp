// Compiles kernels for one GPU, unless the cache has them, and launches them.
#pragma once

#include <future>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/gpu.hpp"
#include "runtime/kernel_cache.hpp"

namespace faltung::cuda {

/// Throws Error when NVRTC cannot be loaded.
KernelKey key_of(const KernelSpec& spec, int architecture);

class Jit final : public Gpu {
 public:
  Jit(const Context& context, KernelCache& cache);
  Jit(const Jit&) = delete;
  Jit& operator=(const Jit&) = delete;
  ~Jit() override;

  GpuLimits limits() const override { return limits_; }
  Kernel load(const KernelSpec& spec) override;
  TensorMapper mapper_for(const TileSpec& spec) override;

 private:
  CUfunction build(const KernelKey& key, const KernelSpec& spec);
  CUfunction load_binary(const std::string& binary, const KernelSpec& spec);

  const Context& context_;
  KernelCache& cache_;
  GpuLimits limits_;
  bool can_start_early_;
  std::mutex mutex_;
  /// By source. The futures are deferred, so different kernels compile on different threads at
  /// once.
  std::unordered_map<std::string, std::shared_future<CUfunction>> functions_;
  std::vector<CUmodule> modules_;
};

}  // namespace faltung::cuda
