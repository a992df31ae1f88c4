// Compiles kernels for one GPU, unless the cache has them, and launches them.
#pragma once

#include <future>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda/driver.hpp"
#include "cuda/gpu.hpp"
#include "runtime/kernel_cache.hpp"

namespace faltung::cuda {

class Jit final : public Gpu {
 public:
  Jit(const Context& context, KernelCache& cache);
  Jit(const Jit&) = delete;
  Jit& operator=(const Jit&) = delete;
  ~Jit() override;

  int multiprocessors() const override { return multiprocessors_; }
  Kernel load(const KernelSpec& spec) override;

 private:
  CUfunction build(const KernelKey& key, const std::string& entry);
  CUfunction load_binary(const std::string& cubin, const std::string& entry);

  const Context& context_;
  KernelCache& cache_;
  int architecture_;
  int multiprocessors_;
  std::mutex mutex_;
  /// By source. The futures are deferred, so different kernels compile on different threads at
  /// once.
  std::unordered_map<std::string, std::shared_future<CUfunction>> functions_;
  std::vector<CUmodule> modules_;
};

}  // namespace faltung::cuda
