// One GPU's memory, stream and clock, and the owner of what its algorithms share.
#pragma once

#include <memory>

#include "cuda/driver.hpp"
#include "cuda/jit.hpp"
#include "runtime/backend.hpp"

namespace faltung::cuda {

DeviceInfo describe_device(int index);

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index);

  const Context& context() const { return context_; }
  Gpu& gpu() { return jit_; }

  Device device() const override { return Device::cuda(context_.index()); }
  DeviceInfo info() const override { return describe_device(context_.index()); }
  std::size_t cache_bytes_to_defeat() const override;
  void* allocate(std::size_t bytes) override;
  void release(void* memory) noexcept override;
  void upload(void* to, const void* host, std::size_t bytes) override { copy(to, host, bytes); }
  void download(void* host, const void* from, std::size_t bytes) override {
    copy(host, from, bytes);
  }
  void copy(void* to, const void* from, std::size_t bytes) override;
  Stream own_stream() override { return {stream_.get()}; }
  void synchronize(Stream stream) override;
  std::uintptr_t queue_identity(Stream stream) const override;
  Replay record(const Work& work) override;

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
};

}  // namespace faltung::cuda
