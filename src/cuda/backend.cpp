#include "cuda/backend.hpp"

#include <fmt/core.h>

#include <array>
#include <bit>

#include "cuda/cudnn/cudnn.hpp"
#include "cuda/nvrtc.hpp"

namespace faltung::cuda {
namespace {

CUdeviceptr device_address(const void* address) { return std::bit_cast<CUdeviceptr>(address); }

std::string version_or_reason(std::string (*version)()) {
  try {
    return version();
  } catch (const Error& error) {
    return fmt::format("missing ({})", error.what());
  }
}

}  // namespace

DeviceInfo describe_device(int index) {
  CUdevice device = 0;
  std::array<char, 256> name{};
  std::size_t memory = 0;
  int version = 0;
  check(driver().cuDeviceGet(&device, index), "find the device");
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "name the device");
  check(driver().cuDeviceTotalMem(&memory, device), "query the device");
  check(driver().cuDriverGetVersion(&version), "query the driver");
  const auto attribute = [&](CUdevice_attribute which) { return device_attribute(index, which); };
  return {Device::cuda(index),
          name.data(),
          memory,
          {{"architecture",
            fmt::format("sm_{}{}", attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR))},
           {"multiprocessors", std::to_string(attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT))},
           {"cuda driver", fmt::format("{}.{}", version / 1000, version % 1000 / 10)},
           {"nvrtc", version_or_reason(nvrtc_version)},
           {"cudnn", version_or_reason(cudnn_version)}}};
}

template <class Object>
std::shared_ptr<Object> CudaBackend::own(Object* object, CUresult (*destroy)(Object*)) const {
  return {object, [this, destroy](Object* owned) {
            const Context::Scope scope(context_);
            if (owned != nullptr) destroy(owned);
          }};
}

CudaBackend::CudaBackend(int index) : context_(index), jit_(context_) {
  const Context::Scope scope(context_);
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  stream_ = own(stream, driver().cuStreamDestroy);
  start_ = make_event();
  stop_ = make_event();
}

std::shared_ptr<CUevent_st> CudaBackend::make_event() const {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "create an event");
  return own(event, driver().cuEventDestroy);
}

std::size_t CudaBackend::cache_bytes_to_defeat() const {
  return device_attribute(context_.index(), CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
}

void* CudaBackend::allocate(std::size_t bytes) {
  const Context::Scope scope(context_);
  CUdeviceptr address = 0;
  check(driver().cuMemAlloc(&address, bytes), fmt::format("allocate {} bytes", bytes));
  return std::bit_cast<void*>(address);
}

void CudaBackend::release(void* memory) noexcept {
  const Context::Scope scope(context_);
  // Freeing waits for the work that is queued on any stream.
  context_.api().cuMemFree(device_address(memory));
}

void CudaBackend::copy(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  const Context::Scope scope(context_);
  check(driver().cuMemcpy(device_address(to), device_address(from), bytes), "copy memory");
  // A copy to the device may return early, and our own stream would not wait for it.
  synchronize({});
}

void CudaBackend::synchronize(Stream stream) {
  const Context::Scope scope(context_);
  check(driver().cuStreamSynchronize(native(stream)), "finish its work");
}

std::uintptr_t CudaBackend::queue_identity(Stream stream) const {
  // This handle means a different stream on every thread.
  static thread_local const char this_thread = 0;
  const void* identity = native(stream) == CU_STREAM_PER_THREAD ? &this_thread : stream.handle;
  return std::bit_cast<std::uintptr_t>(identity);
}

std::shared_ptr<CUgraph_st> CudaBackend::capture(const Work& work) {
  check(driver().cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        "begin a graph");
  CUgraph graph = nullptr;
  try {
    work(own_stream());
  } catch (...) {
    driver().cuStreamEndCapture(stream_.get(), &graph);
    own(graph, driver().cuGraphDestroy).reset();
    throw;
  }
  check(driver().cuStreamEndCapture(stream_.get(), &graph), "capture a graph");
  return own(graph, driver().cuGraphDestroy);
}

// The events are nodes of the graph, so the time has neither launches nor the host's delays in it.
Replay CudaBackend::record(const Work& work) {
  const Context::Scope scope(context_);
  const auto graph = capture([&](Stream stream) {
    const auto mark = [&](CUevent event) {
      check(driver().cuEventRecordWithFlags(event, native(stream), CU_EVENT_RECORD_EXTERNAL),
            "record an event");
    };
    mark(start_.get());
    work(stream);
    mark(stop_.get());
  });
  CUgraphExec instance = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&instance, graph.get(), 0), "prepare a graph");
  return [this, instance = own(instance, driver().cuGraphExecDestroy)] {
    const Context::Scope replaying(context_);
    check(driver().cuGraphLaunch(instance.get(), stream_.get()), "launch a graph");
    synchronize(own_stream());
    float milliseconds = 0;
    check(driver().cuEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "read its clock");
    return milliseconds * 1e-3;
  };
}

}  // namespace faltung::cuda
