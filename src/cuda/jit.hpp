// Compiles kernels for one GPU, once each, and launches them.
#pragma once

#include <future>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda/driver.hpp"
#include "cuda/gpu.hpp"

namespace faltung::cuda {

class Jit final : public Gpu {
 public:
  explicit Jit(const Context& context);
  Jit(const Jit&) = delete;
  Jit& operator=(const Jit&) = delete;
  ~Jit() override;

  int multiprocessors() const override { return multiprocessors_; }
  Kernel load(const KernelSpec& spec) override;

 private:
  CUfunction build(const std::string& source, const std::string& entry);

  const Context& context_;
  int architecture_;
  int multiprocessors_;
  std::mutex mutex_;
  /// By source. The futures are deferred, so different kernels compile on different threads at
  /// once.
  std::unordered_map<std::string, std::shared_future<CUfunction>> functions_;
  std::vector<CUmodule> modules_;
};

}  // namespace faltung::cuda
