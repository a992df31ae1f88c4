// One GPU's memory, stream and clock, and the owner of what its algorithms share.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include "cuda/runtime/cost_model.hpp"
#include "cuda/runtime/description.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/jit.hpp"
#include "runtime/backend.hpp"
#include "runtime/environment.hpp"

namespace faltung::cuda {

class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, KernelCache& kernels);

  const Context& context() const { return context_; }
  Gpu& gpu() { return jit_; }

  Device device() const override { return Device::cuda(context_.index()); }
  DeviceInfo info() const override { return describe_device(context_.index()); }
  std::string fingerprint() const override;
  MemoryStatus memory_status() const override;
  double bytes_per_second() const override { return jit_.limits().rates.bytes; }
  double flops_per_second() const override { return 2 * jit_.limits().rates.tensor_flops; }
  bool allows_tf32() const override { return allows_tf32_; }
  std::size_t cache_bytes_to_defeat() const override;
  std::optional<WorkSize> largest_deferred_race() const override;
  bool plans_in_background() const override { return true; }
  std::span<const char* const> shipped_rankings() const override;
  Inspector* inspector() override;
  void* allocate(std::size_t bytes, Stream stream) override;
  void release(void* memory) noexcept override;
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override;
  void queue_copy(void* to, const void* from, std::size_t bytes, Stream stream) override;
  bool can_reach(const void* address, Stream stream) const override;
  Stream own_stream() override { return {stream_.get()}; }
  void synchronize(Stream stream) override;
  void synchronize_all() noexcept override;
  std::uintptr_t queue_identity(Stream stream) const override;
  std::optional<GraphId> capture_on(Stream stream) const override;
  std::weak_ptr<void> watch_capture(Stream stream) override;
  std::shared_ptr<void> leave_captures_alone() override;
  Replay record(const Work& work) override;
  Replay record_as_calls(const Work& work, Stream stream) override;
  Stopwatch run_timed(const Work& work, Stream stream) override;

 private:
  template <class Object>
  std::shared_ptr<Object> own(Object* object, CUresult (*destroy)(Object*)) const;
  std::shared_ptr<CUevent_st> make_event() const;
  std::shared_ptr<CUgraph_st> capture(const Work& work);

  Context context_;
  Jit jit_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<CUevent_st> start_;
  std::shared_ptr<CUevent_st> stop_;
  /// Pages that were found to be a GPU's, each plus 1. Asking the driver would slow every call.
  mutable std::array<std::atomic<std::uintptr_t>, 16384> device_pages_{};
  // NVIDIA's libraries heed it too.
  bool allows_tf32_ = environment("NVIDIA_TF32_OVERRIDE") != "0";
  mutable std::once_flag described_;
  mutable std::string fingerprint_;
  std::mutex inspector_mutex_;
  std::unique_ptr<Inspector> inspector_;
};

}  // namespace faltung::cuda
