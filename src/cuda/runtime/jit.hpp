// Compiles kernels for one GPU, unless the cache has them, and launches them.
#pragma once

#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/gpu.hpp"
#include "runtime/kernel_cache.hpp"
#include "runtime/keyed_mutex.hpp"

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
  CUfunction function_of(const KernelSpec& spec);
  /// Both give null for a miss.
  CUfunction known(const std::string& source);
  CUfunction load_stored(const KernelKey& key, const KernelSpec& spec);
  CUfunction build(const KernelKey& key, const KernelSpec& spec);
  CUfunction load_binary(const std::string& binary, const KernelSpec& spec);

  const Context& context_;
  KernelCache& cache_;
  GpuLimits limits_;
  bool can_start_early_;
  /// By source, as are the maps, so that different kernels compile on different threads at once.
  KeyedMutex building_;
  std::mutex mutex_;
  std::unordered_map<std::string, CUfunction> functions_;
  std::unordered_map<std::string, std::string> failures_;
  std::vector<CUmodule> modules_;
};

}  // namespace faltung::cuda
