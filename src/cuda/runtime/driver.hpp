// The part of the CUDA driver's interface that Faltung calls.
#pragma once

#include <cuda.h>

#include <mutex>
#include <string_view>

#include "cuda/runtime/library.hpp"
#include "faltung/device.hpp"

namespace faltung::cuda {

struct Driver {
  Library library{"libcuda.so.1"};
  FALTUNG_IMPORT(cuInit);
  FALTUNG_IMPORT(cuGetErrorString);
  FALTUNG_IMPORT(cuDriverGetVersion);
  FALTUNG_IMPORT(cuDeviceGetCount);
  FALTUNG_IMPORT(cuDeviceGet);
  FALTUNG_IMPORT(cuDeviceGetName);
  FALTUNG_IMPORT(cuDeviceGetAttribute);
  FALTUNG_IMPORT(cuDeviceTotalMem);
  FALTUNG_IMPORT(cuDevicePrimaryCtxRetain);
  FALTUNG_IMPORT(cuDevicePrimaryCtxRelease);
  FALTUNG_IMPORT(cuCtxGetCurrent);
  FALTUNG_IMPORT(cuCtxPushCurrent);
  FALTUNG_IMPORT(cuCtxPopCurrent);
  FALTUNG_IMPORT(cuCtxSynchronize);
  FALTUNG_IMPORT(cuMemAlloc);
  FALTUNG_IMPORT(cuMemFree);
  FALTUNG_IMPORT(cuMemGetInfo);
  FALTUNG_IMPORT(cuMemcpyAsync);
  FALTUNG_IMPORT(cuMemsetD8Async);
  FALTUNG_IMPORT(cuPointerGetAttributes);
  FALTUNG_IMPORT(cuStreamCreate);
  FALTUNG_IMPORT(cuStreamDestroy);
  FALTUNG_IMPORT(cuStreamSynchronize);
  FALTUNG_IMPORT(cuStreamBeginCapture);
  FALTUNG_IMPORT(cuStreamEndCapture);
  FALTUNG_IMPORT(cuThreadExchangeStreamCaptureMode);
  // By its old name, which every driver has: the newer toolkits' name needs driver 12.3.
  using CaptureInfo = CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t* id, CUgraph*,
                               const CUgraphNode** dependencies, std::size_t* count);
  CaptureInfo* capture_info = library.find<CaptureInfo>("cuStreamGetCaptureInfo_v2");
  FALTUNG_IMPORT(cuUserObjectCreate);
  FALTUNG_IMPORT(cuUserObjectRelease);
  FALTUNG_IMPORT(cuGraphRetainUserObject);
  FALTUNG_IMPORT(cuGraphInstantiateWithFlags);
  FALTUNG_IMPORT(cuGraphLaunch);
  FALTUNG_IMPORT(cuGraphDestroy);
  FALTUNG_IMPORT(cuGraphExecDestroy);
  FALTUNG_IMPORT(cuEventCreate);
  FALTUNG_IMPORT(cuEventDestroy);
  FALTUNG_IMPORT(cuEventRecordWithFlags);
  FALTUNG_IMPORT(cuEventQuery);
  FALTUNG_IMPORT(cuEventSynchronize);
  // The same: its newer name needs driver 12.8.
  using ElapsedTime = CUresult(float* milliseconds, CUevent start, CUevent stop);
  ElapsedTime* elapsed_time = library.find<ElapsedTime>("cuEventElapsedTime");
  FALTUNG_IMPORT(cuModuleLoadData);
  FALTUNG_IMPORT(cuModuleUnload);
  FALTUNG_IMPORT(cuModuleGetFunction);
  FALTUNG_IMPORT(cuFuncSetAttribute);
  FALTUNG_IMPORT(cuLaunchKernelEx);
  FALTUNG_IMPORT(cuLaunchHostFunc);
};

/// Throws Error in the forked child of a process that has asked for a GPU.
void expect_same_process();

/// Loaded and initialised on first use. Throws Error when there is no driver or no GPU, and in such
/// a child.
const Driver& driver();

/// Throws Error, or OutOfMemory, with what was being done.
void check(CUresult result, std::string_view action);

int device_attribute(int index, CUdevice_attribute attribute);

/// Held while kernels load or unload, ours or cuFFT's. Under compute-sanitizer, two threads that do
/// that at once wait for each other inside the driver for ever.
std::mutex& module_mutex() noexcept;

inline CUstream native(Stream stream) { return static_cast<CUstream>(stream.handle); }

inline bool is_default(Stream stream) {
  return stream.handle == nullptr || native(stream) == CU_STREAM_LEGACY;
}

/// A device's primary context, which is the one that the CUDA runtime and frameworks use.
class Context {
 public:
  /// Makes the context current on this thread, and restores the caller's afterwards.
  class Scope {
   public:
    explicit Scope(const Context& context) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    bool pushed_ = false;
  };

  /// For all work but launches. While any thread captures a graph, the driver by default takes an
  /// allocation or a wait for a mistake and spoils that graph. Ours are no part of it.
  class SideScope {
   public:
    explicit SideScope(const Context& context) noexcept;
    SideScope(const SideScope&) = delete;
    SideScope& operator=(const SideScope&) = delete;
    ~SideScope();

   private:
    Scope scope_;
    const Driver& driver_;
    CUstreamCaptureMode other_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  explicit Context(int index);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  int index() const { return index_; }
  /// For destructors, which must not call anything that throws.
  const Driver& api() const noexcept { return driver_; }

 private:
  const Driver& driver_ = driver();
  int index_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

}  // namespace faltung::cuda
